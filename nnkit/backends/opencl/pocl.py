"""The cases in which PoCL, the driver for CPUs, would fail later and without saying why."""

from __future__ import annotations

import shutil
from typing import Any

INSTALL = "`conda install -c conda-forge pocl pyopencl`, or `apt install pocl-opencl-icd`"


def objection(device: Any) -> str | None:
    if "PoCL" not in device.platform.version:
        return None
    if device.version.endswith("-generic"):
        return (
            f"this build of PoCL does not know this CPU, and can make no kernel for it. Run {INSTALL}, "
            "and `pip uninstall pocl-binary-distribution`"
        )
    if "-linux-" in device.version and not shutil.which("ld"):  # it might end the process at the first launch
        return "it needs the linker `ld`, which is not on PATH. Install it, as with `apt install binutils`"
    return None
