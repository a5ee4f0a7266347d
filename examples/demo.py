"""The main job on a built-in model: trace, rewrite, run on XLA, check, and draw."""

import sys
from pathlib import Path

import numpy as np

import nnkit as nk

folder = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
folder.mkdir(parents=True, exist_ok=True)

graph = nk.zoo.resnet()
fast = nk.optimize(graph, verify=True)
print(f"{graph!r}\n\n{fast.history}\n\n{fast!r}\n")

images = np.random.default_rng(0).random((4, *graph.inputs[0].shape[1:]), np.float32)
compiled = nk.compile(graph)(images)
plain = nk.compile(graph, backend="numpy", optimize=False)(images)
np.testing.assert_allclose(compiled, plain, rtol=1e-3, atol=1e-4)
print(f"Optimised on XLA and node by node on NumPy, the results differ by {abs(compiled - plain).max():.1e}.")

nk.save(fast, folder / "demo.svg")
nk.save(fast, folder / "demo.html")
print(f"Open {folder / 'demo.svg'} for the picture, or {folder / 'demo.html'} to step through the passes.")
