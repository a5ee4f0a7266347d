"""The native backend: kernels from the loop IR, compiled by LLVM and run on nnkit's own threads.

A stage is fused (`backends.fusion`), each kernel gets a schedule (`schedules`), its loops lose their sizes
(`routine`) and become LLVM (`emitter`, `jit`), and a `plan` lists them for the `pool` to run.
"""

from nnkit.backends.native.backend import Native
