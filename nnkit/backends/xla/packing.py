"""Letting XLA's CPU kernels lay their weights out once.

A matrix product first copies its right operand into panels that suit the kernel. With few rows, that copy
is a third of the work. XLA keeps the panels between calls if it is promised that an argument never changes.
"""

from __future__ import annotations

from typing import Any

from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxlib.mlir import ir

PACKED_BYTES = 512 * 2**20
"""Each compiled size has its own panels. Once a program's reach this, further sizes run without."""


def promise_constant(lowered: Any, count: int) -> None:
    """Mark the last `count` arguments. JAX has no function for this, so the module is edited."""
    module = lowered.compiler_ir()
    with module.context:
        main: Any = ir.SymbolTable(module.operation)["main"]
        given = main.arg_attrs if "arg_attrs" in main.attributes else [()] * len(main.arguments)
        attrs = [{named.name: named.attr for named in each} for each in given]
        for each in attrs[len(attrs) - count :]:
            each["mhlo.frontend_attributes"] = ir.DictAttr.get({"is_constant": ir.StringAttr.get("true")})
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for each in attrs])


def private_copy(executable: Any, device: Any) -> Any:
    """The same machine code, with panels of its own.

    XLA knows a packed weight by its address alone. If programs shared an executable, the weights of one
    could be allocated where those of another had been, and be answered with the old panels.
    """
    code, takes, gives = serialize(executable)
    return deserialize_and_load(code, takes, gives, backend=device.client, execution_devices=[device])
