"""What to tell a person about a node that cannot run: the rule, the values at fault, and the fix."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nnkit.errors import GraphError, NNKitError, ShapeError, UnsupportedError
from nnkit.ir.builder import Builder
from nnkit.ir.graph import Graph, Problem
from nnkit.ir.node import Node
from nnkit.ir.why import Story, explain, sizes_that_give
from nnkit.shapes import shape_text

_MOST_STORIES = 20  # each walks the graph, and later problems are rarely read


def unknown_op(node: Node) -> Problem:
    message = (
        f"Unknown op {node.op} in node {node.name!r}. "
        f'Fix: define it with @nk.op("{node.op}"), or cut the graph before it with outputs=.'
    )
    return Problem(node.name, node.op, "unknown op", message)


def failure(builder: Builder, node: Node, error: Exception) -> Problem:
    """The problem of a node whose lowering or shape rule raised."""
    cause = (
        str(error) if isinstance(error, NNKitError) else f"its inputs or attributes are malformed ({error!r})"
    )
    if isinstance(error, UnsupportedError):
        return Problem(node.name, node.op, "unsupported", f"Unsupported {node.op} {node.name!r}: {cause}")
    lines = [f"ShapeError in {node.op} {node.name!r}: {cause}"]
    lines += [f"  at {origin.source}" for origin in node.origins[:1] if origin.source]
    lines += ["", *(f"    {value!r}" for value in node.inputs if value.name)]
    stories = list(_stories(builder, node, cause)) if len(builder.problems) < _MOST_STORIES else []
    for story in stories:
        if not story.value.is_constant:
            lines += ["", "  " + repr(story).replace("\n", "\n  ")]
    fixes = list(_fixes(stories)) or ["change the node or its inputs so that this holds, or check shapes="]
    lines += ["", f"  Fix: {', or '.join(fixes)}."]
    return Problem(node.name, node.op, "shape", "\n".join(lines))


def _stories(builder: Builder, node: Node, cause: str) -> Iterator[Story]:
    """For each size that the error quotes, the story of an input's dim of that size."""
    quoted = re.search(r"but (?:they are (.+) and (.+)|(.+) is less than (.+))$", cause)
    so_far = Graph(builder.name, tuple(builder.inputs), tuple(builder.nodes), ())
    axes = [(value, axis) for value in node.inputs if value.shape for axis in reversed(range(value.rank))]
    for text in filter(None, quoted.groups()) if quoted else ():
        if found := next((at for at in axes if str(at[0].shape[at[1]]) == text), None):
            axes = [at for at in axes if at[0] != found[0]]
            yield explain(so_far, *found)


def _fixes(stories: list[Story]) -> Iterator[str]:
    if len(stories) != 2:
        return
    for story, other in sorted([stories, stories[::-1]], key=lambda pair: not pair[0].value.is_constant):
        wanted = other.value.shape[other.axis]
        if isinstance(wanted, int) and (feeds := sizes_that_give(story, wanted)):
            yield from feeds
        else:
            shape = [wanted if axis == story.axis else size for axis, size in enumerate(story.value.shape)]
            yield f"give {story.value.name!r} the shape {shape_text(shape)}"


def raise_problems(graph: Graph) -> None:
    """Raise everything that stops a graph from running, in one error."""
    if not graph.problems:
        return
    alike: dict[str, list[Problem]] = {}
    for problem in graph.problems:
        alike.setdefault(problem.op if problem.kind == "unknown op" else problem.message, []).append(problem)
    parts = [f"{graph.name!r} has {len(graph.problems)} problem{'s' * (len(graph.problems) > 1)}:"]
    for first, *rest in alike.values():
        others = ", ".join(repr(problem.node) for problem in rest[:5])
        more = f" and {len(rest) - 5} more" if len(rest) > 5 else ""
        parts.append(first.message + (f" It is also in {others}{more}." if rest else ""))
    kinds = {problem.kind for problem in graph.problems}
    error = ShapeError if kinds == {"shape"} else GraphError if "shape" in kinds else UnsupportedError
    raise error("\n\n".join(parts))
