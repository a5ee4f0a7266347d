"""What PoCL 3, the version on PyPI, needs: a linker, and the CPU name of its library of built-in functions.

PoCL picks that library by the CPU's features, but compiles kernels for the name that its LLVM gives the
CPU. An unknown CPU, such as Zen 5, is `generic`, and every build fails. Zen 4 is taken for Zen 3, which lacks
the library's AVX-512, and a call of `exp` crashes. There is no setting for the name, so we replace it in
PoCL's device record.
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
from pathlib import Path
from typing import Any

from nnkit.errors import UnsupportedError

_RECORD_BYTES = 1024  # the field lies well within this much of the record
_LIBRARY_CPUS = {  # newest first, with the features that each needs
    b"skylake-avx512": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    b"haswell": {"avx2", "fma", "bmi2", "f16c", "movbe"},
    b"sandybridge": {"avx"},
    b"x86-64": set(),
}


def require_linker(device: Any) -> None:
    """Without one, PoCL ends the whole process at the first launch."""
    if "PoCL 3.0" in device.platform.version and not shutil.which("ld"):
        raise UnsupportedError(
            f"The OpenCL device {device.name!r} needs the linker `ld`, which is not on PATH. "
            "Install it, for example with: apt install binutils"
        )


def name_the_cpu(device: Any) -> None:
    """Any other device, and any other version of PoCL, is left alone."""
    named = re.search(r"x86_64-\w+-linux-gnu-(\S+)$", device.version)
    if not named or not re.search(r"PoCL 3\..*DISTRO", device.platform.version):
        return
    features = set(Path("/proc/cpuinfo").read_text().split())
    name = next(name for name, needed in _LIBRARY_CPUS.items() if needed <= features)
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for address in range(device.int_ptr, device.int_ptr + _RECORD_BYTES, 8):
            field = ctypes.c_void_p.from_address(address)
            if _holds(memory.fileno(), field.value or 0, named[1].encode() + b"\0"):
                strdup = ctypes.CDLL(None).strdup  # PoCL owns the string, and may free it
                strdup.restype = ctypes.c_void_p
                field.value = strdup(name)
                return


def _holds(memory: int, address: int, text: bytes) -> bool:
    """Reads through the memory file, where a field that is no pointer gives an error and not a crash."""
    try:
        return os.pread(memory, len(text), address) == text
    except (OSError, OverflowError):
        return False
