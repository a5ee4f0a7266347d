"""Where a file declares an output otherwise than its nodes give it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnkit.ir.graph import Graph, Problem
from nnkit.ir.value import UNKNOWN, Value, dtype_name
from nnkit.shapes import Dim, Size, same, shape_text, symbol


def misdeclared_outputs(graph: Graph) -> Iterator[Problem]:
    """They stop nothing, because the nodes decide; but one side or the other is a mistake."""
    said = graph.metadata.get("onnx", {})
    for value in graph.outputs:
        if value.shape is None or value.sequence or value.dtype == UNKNOWN:
            continue
        dims, dtype = (
            said.get("output_dims", {}).get(value.name),
            said.get("output_dtypes", {}).get(value.name),
        )
        other_shape = dims is not None and _shapes_clash(graph, dims, value, said.get("dim_names", {}))
        if other_shape or dtype not in (None, dtype_name(value.dtype)):
            shape: Any = None if dims is None else ["?" if dim is None else dim for dim in dims]
            message = (
                f"The file declares the output {value.name!r} as {dtype or ''}{shape_text(shape)}, but its "
                f"nodes give {value.type}, and nnkit follows them. Fix: if the declaration is right, look "
                "for the node at fault with g.why; if not, nk.save writes the right one."
            )
            node = graph.producer(value)
            yield Problem(node.name if node else "", node.op if node else "", "declared", message)


def _shapes_clash(graph: Graph, dims: Sequence[Any], value: Value, spellings: Mapping[str, Any]) -> bool:
    as_loaded = {name: text for name, text in spellings.items() if name in graph.symbols}
    symbols = {text: symbol(name) for name, text in as_loaded.items() if isinstance(text, str)}

    def clash(dim: Any, size: Size) -> bool:
        if isinstance(dim, int) and dim >= 0:  # a size that the caller set free is no fault of the file
            return not same(dim, size) and (not isinstance(size, Dim) or size.symbols <= as_loaded.keys())
        named = symbols.get(dim) if isinstance(dim, str) and dim.isidentifier() else None
        if named is None or not isinstance(size, Dim) or size.symbols != named.symbols:
            return False
        return not same(named, size) and all(a.kind in ("symbol", "floordiv") for m in size.terms for a in m)

    with graph.facts():
        return len(dims) != value.rank or any(map(clash, dims, value.shape))
