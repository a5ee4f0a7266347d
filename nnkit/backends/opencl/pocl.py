"""Making PoCL work on a CPU that is newer than its compiler.

The LLVM inside PoCL calls a CPU that it does not know `generic`, and then refuses that name, so that
every build fails. PoCL 3.0, the version on PyPI, has no setting for the name. It keeps the name in its
device record, so we point that field at an older CPU whose instructions this one has.
"""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

_RECORD_BYTES = 1536  # the field lies well within this much of the record
_UNKNOWN = b"generic\0"
_KNOWN_CPUS = {  # newest first, with the features that each needs
    b"skylake-avx512": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    b"haswell": {"avx2", "fma", "bmi2", "f16c", "movbe"},
    b"x86-64": set(),
}


def name_the_cpu(device: Any) -> None:
    """If a PoCL device does not know this CPU, tell it the nearest one that it knows."""
    if sys.platform != "linux" or not device.version.endswith("x86_64-unknown-linux-gnu-generic"):
        return
    features = set(Path("/proc/cpuinfo").read_text().split())
    name = next(name for name, needed in _KNOWN_CPUS.items() if needed <= features)
    with open("/proc/self/mem", "rb", buffering=0) as memory:
        for address in range(device.int_ptr, device.int_ptr + _RECORD_BYTES, 8):
            field = ctypes.c_void_p.from_address(address)
            if _points_at_unknown(memory.fileno(), field.value or 0):
                strdup = ctypes.CDLL(None).strdup  # PoCL owns the string, and may free it
                strdup.restype = ctypes.c_void_p
                field.value = strdup(name)
                return


def _points_at_unknown(memory: int, address: int) -> bool:
    """Reads through the memory file, where a field that is no pointer gives an error and not a crash."""
    try:
        return os.pread(memory, len(_UNKNOWN), address) == _UNKNOWN
    except (OSError, OverflowError):
        return False
