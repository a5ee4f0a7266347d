"""From a frozen GraphDef to a graph of `tf.*` nodes.

A node's first result has the node's name, and the others are `name:1`, `name:2` and so on.

Our graphs have no control edges, so a check gives a token, `name:checks`, and the outputs wait for all
tokens. A function or branch with checks inside takes one token more than in the file, and returns one more.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nnkit.errors import FormatError, GraphError, UnsupportedError, suggest
from nnkit.formats.tensorflow.graphdef.effects import CHECKS, PLACEHOLDERS, VARIABLES, Effects, is_custom
from nnkit.formats.tensorflow.graphdef.ends import placeholders, unread, within_reach
from nnkit.formats.tensorflow.graphdef.protos import HOW_TO_FREEZE, Attributes, parse, placeholder, sizes_of
from nnkit.formats.tensorflow.graphdef.results import limited, result_count, result_dtype
from nnkit.formats.tensorflow.graphdef.wiring import End, Wiring, end_of
from nnkit.formats.tensorflow.reading import Subgraphs, declared_shape, symbol_names
from nnkit.ir import DTYPES, UNKNOWN, Graph, Names, Node, Origin, Value, assemble, rebuild, untyped
from nnkit.ir.cut import with_free_inputs

_DATAFLOW_LOOPS = ("Enter", "Exit", "NextIteration", "LoopCond")
_LAST_WITHOUT_SCALARS = 21  # up to this version, a Placeholder with no dims has any rank
_LONGEST_MESSAGE = 300


def read(
    path: str | Path, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None,
    mentioned: Iterable[str] = (),
) -> Graph:  # fmt: skip
    """Placeholders are the inputs and unread results the outputs, unless others are named.

    The ends keep the order that they are given in. They keep their spelling too, `x` or `x:0`, as do the
    other names that the caller has `mentioned`. Only what TensorFlow would run for the outputs is read.
    """
    proto = parse(Path(path))
    sources, file = _by_name(proto.node), _File(proto)
    chosen = [*mentioned, *(inputs or ()), *(outputs or ())]
    spellings = {end_of(name, sources, "The graph is asked for"): name for name in chosen}
    wiring = Wiring(sources, tuple(end_of(name, sources) for name in inputs or ()))
    inner = [end for end in wiring.fed if sources[end[0]].op not in PLACEHOLDERS]
    wanted = [end_of(name, sources) for name in outputs] if outputs else unread(wiring)
    stray = [name for name, source in sources.items() if source.op == "Assert" and not outputs]
    effects = file.effects.on_the_way(wiring, wiring.makers(wanted), stray)
    if inputs is None:
        among = wiring.needed([*wiring.makers(wanted), *effects]) if outputs else sources
        wiring = Wiring(sources, placeholders(sources, among))
    elif inner:
        effects = within_reach(wiring, effects)
    graph = _Reader(file, wiring, spellings).graph(Path(path).stem, wanted, effects)
    if not inner:
        return graph
    found = _inferred(proto, sources, inner, spellings)
    typed = [found.get(value.name, value) if value.shape is None else value for value in graph.inputs]
    graph = assemble(graph.name, typed, graph.spare_constants, graph.nodes, list(map(str, graph.outputs)))
    return with_free_inputs(graph)


def _inferred(
    proto: Any, sources: Mapping[str, Any], ends: Sequence[End], spellings: Mapping[End, str]
) -> dict[str, Value]:
    """The types of the values where a graph is cut, as far as the part that is cut off tells them."""
    try:
        wiring = Wiring(sources, placeholders(sources, Wiring(sources).needed(name for name, _ in ends)))
        before = _Reader(_File(proto), wiring, spellings).graph("", ends, ())
    except UnsupportedError:  # which may be the reason for the cut
        return {}
    return {v.name: Value.of(v.name, v.type) for v in rebuild(before).outputs if v.dtype != UNKNOWN}


def _by_name(nodes: Sequence[Any]) -> dict[str, Any]:
    sources: dict[str, Any] = {}
    for node in nodes:
        if not node.name or not node.op:
            raise FormatError(
                "A node has no name or no op, so the file is corrupt or no GraphDef. Export it again."
            )
        if sources.setdefault(node.name, node) is not node:
            raise GraphError(f"The name {node.name!r} is given to two nodes. Rename one of them.")
    return sources


def _refuse_state(source: Any) -> None:
    if source.op in VARIABLES:
        raise UnsupportedError(
            f"Node {source.name!r} is a {source.op}, so the graph is not frozen. {HOW_TO_FREEZE}"
        )
    if source.op in _DATAFLOW_LOOPS:
        raise UnsupportedError(
            f"Node {source.name!r} is part of a loop made of Switch and Merge. {HOW_TO_FREEZE}"
        )


def _token(name: str) -> Value:
    return Value(f"{name}:checks", DTYPES["bool"], ())


class _File:
    """What the graph and its functions share."""

    def __init__(self, proto: Any) -> None:
        self.library = {function.signature.name: function for function in proto.library.function}
        self.effects = Effects(self.library)
        self.subgraphs, self.attributes, self.symbols = Subgraphs(), Attributes(), Names()
        self.version = proto.versions.producer

    def function(self, name: str, with_token: bool) -> Graph:
        if name not in self.library:
            raise GraphError(f"The function {name!r} is not in the file. {suggest(name, self.library)}")
        key = _token(name).name if with_token else name
        return self.subgraphs.fetch(key, functools.partial(self._read_function, name, with_token))

    def _read_function(self, name: str, with_token: bool) -> Graph:
        function = self.library[name]
        arguments = [placeholder(argument.name, argument.type) for argument in function.signature.input_arg]
        sources = _by_name([*arguments, *function.node_def])
        wiring = Wiring(sources, tuple((argument.name, 0) for argument in arguments))
        results = [function.ret[result.name] for result in function.signature.output_arg]
        wanted = [end_of(result, sources, f"The function {name!r} returns") for result in results]
        awaited = sorted(sources.keys() & function.control_ret.values())
        effects = self.effects.on_the_way(wiring, wiring.makers(wanted), awaited)
        picked: dict[str, set[str]] = {}
        for reference in (*results, *(read for source in sources.values() for read in source.input)):
            if len(parts := reference.split(":")) == 3:
                picked.setdefault(parts[0], set()).add(parts[1])
        return _Reader(self, wiring, {}, f"{name}/", picked).graph(name, wanted, effects, with_token)


@dataclasses.dataclass
class _Reader:
    """Reads the graph, one function or one branch. `picked` are the names by which results are read."""

    file: _File
    wiring: Wiring
    spellings: Mapping[End, str]
    prefix: str = ""
    picked: Mapping[str, set[str]] = dataclasses.field(default_factory=dict)
    constants: list[Value] = dataclasses.field(default_factory=list, init=False)
    nodes: list[Node] = dataclasses.field(default_factory=list, init=False)
    held_back: set[End] = dataclasses.field(default_factory=set, init=False)  # outputs that wait for checks

    def graph(
        self, name: str, wanted: Sequence[End], effects: Sequence[str], with_token: bool = False
    ) -> Graph:
        wiring, sources = self.wiring, self.wiring.sources
        found = wiring.needed([*wiring.makers(wanted), *effects])
        needed = [label for label in sources if label in found] if wiring.inside is None else list(found)
        for label in needed:
            _refuse_state(sources[label])
        self.refuse_guarded(wanted)
        outputs, tokens = list(map(self.spelled, wanted)), list(map(self.token_of, effects))
        if tokens and not with_token:
            self.hold_back(wanted, effects)
        if wiring.inside is None:
            inputs = [self.declared(sources[end[0]], end[1], self.spelled(end)) for end in wiring.fed]
        else:
            inputs = [untyped(self.spelled(end)) for end in wiring.captured]
        counts = {label: result_count(sources[label]) for label in needed}
        for maker, index in (*wanted, *(end for label in needed for end in wiring.operands(label))):
            counts[maker] = limited(maker, max(counts.get(maker, 1), index + 1))
        for label in needed:
            self.add(sources[label], counts[label])
        if with_token:
            inputs.append(_token(f"{self.prefix}:before"))
            outputs.append(_token(f"{self.prefix}:after").name)
            self.add_after(inputs[-1].name, tokens, outputs[-1])
        for end, output in dict(zip(wanted, outputs, strict=False)).items():
            if end in self.held_back:
                self.add_after(self.spelled(end), tokens, output)
        return assemble(name, inputs, self.constants, self.nodes, outputs)

    def spelled(self, end: End) -> str:
        name = self.spellings.get(end) or self.prefix + (f"{end[0]}:{end[1]}" if end[1] else end[0])
        return name + ":unchecked" * (end in self.held_back)

    def refuse_guarded(self, wanted: Sequence[End]) -> None:
        for end in wanted:
            if (guards := self.wiring.guards(end)) is None or guards:
                when = f"only for one truth of {self.spelled(min(guards)[0])!r}" if guards else "never"
                raise UnsupportedError(
                    f"{self.spelled(end)!r} follows a Switch, and is computed {when}. "
                    "Ask for the result of the Merge behind it."
                )

    def token_of(self, label: str) -> str:
        """A custom op gives no token, so its first result serves."""
        is_its_own = is_custom(self.wiring.sources[label])
        return self.made((label, 0)) if is_its_own else _token(self.prefix + label).name

    def made(self, end: End) -> str:
        return self.spelled(end) + ":unused" * (end in self.wiring.given)

    def hold_back(self, wanted: Sequence[End], effects: Sequence[str]) -> None:
        self.held_back = set(wanted) - self.wiring.given
        if not self.held_back:
            raise UnsupportedError(
                f"No output is computed, so none can wait for {effects[0]!r}. Give outputs=."
            )

    def add_after(self, value: str, tokens: Sequence[str], result: str) -> None:
        reads = tuple(map(untyped, (value, *tokens)))
        self.nodes.append(Node(f"{result}:after", "tf.after", reads, (untyped(result),)))

    def add(self, source: Any, count: int) -> None:
        label, makes = self.prefix + source.name, [self.made((source.name, i)) for i in range(count)]
        if source.op in PLACEHOLDERS:
            if (source.name, 0) not in self.wiring.given:
                raise GraphError(f"The outputs also need the placeholder {label!r}. Add it to inputs=.")
        elif source.op == "Const":
            self.constants.append(
                Value.constant(makes[0], self.file.attributes.array(source.attr["value"].tensor))
            )
        elif is_custom(source) and source.name in self.picked:
            node = self.node(source, [f"{name}:unnamed" for name in makes])
            results = tuple(Value(name, v.dtype, None) for name, v in zip(makes, node.outputs, strict=True))
            names = {"names": tuple(sorted(self.picked[source.name]))}
            self.nodes += [node, Node(f"{label}:named", "tf.named_results", node.outputs, results, names)]
        else:
            self.nodes.append(self.node(source, makes))

    def node(self, source: Any, makes: Sequence[str]) -> Node:
        label, with_token = self.prefix + source.name, self.file.effects.are_inside(self.wiring, source.name)
        op, attrs = self.op_and_attrs(source, len(makes), with_token)
        reads = [untyped(self.spelled(end)) for end in self.wiring.operands(source.name)]
        results = [
            self.declared(source, i, name)
            if is_custom(source)
            else Value(name, result_dtype(source, i), None)
            for i, name in enumerate(makes)
        ]
        if with_token:
            self.constants.append(Value.constant(_token(f"{label}:before").name, True))
            reads.append(self.constants[-1])
            count = max(len(graph.outputs) for graph in Node("", op, (), (), attrs).subgraphs) - 1
            spare = (untyped(self.made((source.name, i))) for i in range(len(results), count))
            results = [*results[:count], *spare, _token(label)]
        elif source.op in CHECKS:
            results = [*results[: source.op != "Assert"], _token(label)]
        labels = tuple(source.name.split("/")[:-1]), (Origin(source.name, f"tf.{source.op}"),)
        return Node(label, op, tuple(reads), tuple(results), attrs, *labels, symbol_names(results))

    def op_and_attrs(self, source: Any, count: int, with_token: bool) -> tuple[str, dict[str, Any]]:
        wiring, name = self.wiring, source.name
        if wiring.fork(name):
            sides = (("else_branch", False), ("then_branch", True))
            return "tf.If", {key: self.branch(name, truth, count, with_token) for key, truth in sides}
        if source.op == "Merge":
            return "tf.Merge", {"index": wiring.reads(name).index(wiring.operands(name)[0])}
        if source.op == "Assert":
            return "tf.Assert", {"message": self.words(wiring.reads(name)[1:])}
        function = functools.partial(self.file.function, with_token=with_token)
        # The runtime's own notes start with an underscore, and the operands' dtypes with a T.
        return f"tf.{source.op}", {
            key: self.file.attributes.value(attribute, function)
            for key, attribute in sorted(source.attr.items())
            if key[:1] != "_" and not (key[:1] == "T" and (attribute.type or attribute.list.type))
        }

    def branch(self, merge: str, truth: bool, count: int, with_token: bool) -> Graph:
        fork = self.wiring.fork(merge)
        assert fork is not None
        wiring = self.wiring.branch(fork, truth)

        def read_branch() -> Graph:
            effects = self.file.effects.on_the_way(wiring, [merge])
            name, wanted = f"{self.prefix}{merge}/{truth}".lower(), [(merge, i) for i in range(count)]
            return dataclasses.replace(self, wiring=wiring).graph(name, wanted, effects, with_token)

        return self.file.subgraphs.fetch((self.prefix, merge, wiring.assumed, count, with_token), read_branch)

    def words(self, ends: Sequence[End]) -> str:
        """The constant strings among what an Assert prints."""
        sources = (self.wiring.sources[self.wiring.origin(end)[0]] for end in ends)
        strings = (text for s in sources if s.op == "Const" for text in s.attr["value"].tensor.string_val)
        return b" ".join(strings).decode(errors="replace").strip()[:_LONGEST_MESSAGE]

    def declared(self, source: Any, index: int, name: str) -> Value:
        """A result with the dtype and shape that the file gives it, if it does."""
        notes = source.attr["_output_shapes"].list.shape if "_output_shapes" in source.attr else ()
        shape = notes[index] if index < len(notes) else None
        if source.op.startswith("Placeholder") and "shape" in source.attr:
            shape = source.attr["shape"].shape
            is_legacy = source.op == "Placeholder" and self.file.version <= _LAST_WITHOUT_SCALARS
            shape = None if is_legacy and not shape.dim else shape
        elif source.op == "Const":
            shape = source.attr["value"].tensor.tensor_shape
        sizes = shape and sizes_of(shape)
        shaped = sizes and declared_shape(name, sizes, self.file.symbols)
        return Value(name, result_dtype(source, index), shaped)
