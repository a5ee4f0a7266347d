"""From a name such as `xla:gpu:1` to a backend. Each is imported only when it is asked for."""

from __future__ import annotations

import re
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

from nnkit.backends.base import Backend
from nnkit.backends.xla import rules  # noqa: F401 - `skip=` may name them on any backend
from nnkit.errors import InputError, NNKitError, suggest

NAMES = ("native", "numpy", "xla", "xla:cpu", "xla:gpu", "opencl")
_NAME = re.compile(r"native|numpy|(opencl|xla)(?:(?<=xla):(cpu|gpu|tpu))?(?::([0-9]{1,6}))?")


def find_backend(wanted: object, others: tuple[str, ...] = (), threads: int | None = None) -> Backend:
    """`others` are further names that the caller knows, for the suggestion."""
    if isinstance(wanted, type) and issubclass(wanted, Backend):
        wanted = wanted()
    if isinstance(wanted, Backend):
        return _complete(wanted)
    match = _NAME.fullmatch(wanted) if isinstance(wanted, str) else None
    if not match:
        raise InputError(f"There is no backend {wanted!r}. {suggest(wanted, dict.fromkeys(NAMES + others))}")
    family, platform, index = match[1], match[2], int(match[3]) if match[3] else None
    backend: Backend
    if family == "xla":
        from nnkit.backends.xla.backend import XLA

        backend = XLA(platform, index)
    elif wanted == "native":
        from nnkit.backends.native import Native

        backend = Native(threads)
    elif family == "opencl":
        from nnkit.backends.opencl import OpenCL

        backend = OpenCL(device=index or 0)
    else:
        from nnkit.backends.numpy import NumPy

        backend = NumPy()
    backend.name = match[0]
    return backend


def default_backend() -> str:
    """Importing JAX takes a second, so it is asked for a GPU only if one of its plug-ins is installed."""
    has_plugin = any(map(find_spec, ("jax_plugins", "libtpu")))
    return "xla" if has_plugin and import_module("jax").default_backend() != "cpu" else "native"


def available_backends() -> list[str]:
    """The names that work on this machine."""
    names = ["native", "xla", "numpy"]
    for name in ("xla:gpu", "opencl"):
        with suppress(NNKitError):
            names.append(find_backend(name).name)
    return names + ["xla:cpu"] * ("xla:gpu" in names)


def _complete(backend: Backend) -> Backend:
    kind = type(backend)
    has_factory = kind.create is not Backend.create or kind.runner is not Backend.runner
    parts = {"a name": backend.name, "check()": kind.check is not Backend.check, "create()": has_factory}
    if missing := [part for part, present in parts.items() if not present]:
        raise InputError(
            f"The backend {kind.__name__} lacks {' and '.join(missing)}. Define that in its class."
        )
    return backend
