"""The native backend: kernels from the loop IR, compiled by LLVM and run on nnkit's own threads.

A stage is fused (`backends.fusion`), each kernel gets a schedule (`backends.schedules`), its loops lose
their sizes (`loops.routine`) and become LLVM (`emitter`, `jit`), and a `plan` lists them for the `pool`.
"""

from nnkit.backends.native.backend import Native
