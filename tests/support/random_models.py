"""Seeded random ONNX models with symbolic sizes, spelled as exporters spell them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FAR = 2**63 - 1


class Draft:
    """A model in the making. Each step reads a float value, given with its rank, and returns another."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.count = [], [], 0
        self.values = [("x", 3), ("y", 3)]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def const(self, data, dtype=np.int64):
        self.weights.append(numpy_helper.from_array(np.asarray(data, dtype), self.name()))
        return self.weights[-1].name

    def real(self, data):
        return self.const(data, np.float32)

    def op(self, kind, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.const(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [self.name()], **attrs))
        return self.nodes[-1].output[0]

    def axis(self, rank):
        return int(self.rng.integers(-rank, rank))

    def dim(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def size(self):
        """A one-element tensor, computed from some value's dim."""
        x, rank = self.pick(*self.values)
        size = self.dim(x, self.axis(rank))
        for _ in range(self.pick(0, 1, 1, 2)):
            kind = self.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Neg", "Floor", "Ceil")
            if kind in ("Floor", "Ceil"):
                real = self.op("Cast", size, to=TensorProto.FLOAT)
                real = self.op(self.pick("Mul", "Div"), real, self.real(self.pick(0.5, 0.7, 1.5, 3)))
                size = self.op("Cast", self.op(kind, real), to=TensorProto.INT64)
            else:
                size = self.op(kind, size, *([] if kind == "Neg" else [[self.pick(1, 2, 3)]]))
        return size

    def subgraph(self, x, inputs=(), extra=()):
        """One step on `x`, in a graph of its own that keeps the rank."""
        outer, self.nodes = self.nodes, []
        result = self.op("Identity", self.pick(unary, sliced, joined, padded, binary)(self, *x)[0])
        outputs = [*(self.op("Identity", name) for name in extra), result]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self.name(), inputs, [onnx.ValueInfoProto(name=n) for n in outputs])


def unary(d, x, rank):
    kind = d.pick("Relu", "Neg", "Abs", "Tanh", "Sigmoid", "Identity", "Softmax", "Add", "Mul", "Div", "Sub")
    if kind == "Softmax":
        return d.op(kind, x, axis=d.axis(rank)), rank
    if kind in ("Add", "Mul", "Div", "Sub"):
        return d.op(kind, x, d.real(np.full(d.pick((), (1,), (1,) * rank), d.pick(1, -1, 2, 0.5)))), rank
    return d.op(kind, x), rank


def binary(d, x, rank):
    other = d.pick(*[name for name, r in d.values if r <= rank] or [x])
    return d.op(d.pick("Add", "Sub", "Mul", "Max"), x, other), rank


def sliced(d, x, rank):
    start, end = (d.size() if d.pick(0, 0, 1) else [d.pick(*ends)] for ends in ((0, 1, -1, -3), (2, -1, FAR)))
    step = d.pick(1, 1, 2, -1, -2)
    if step < 0:
        start, end = d.pick(end, [-1]), d.pick(start, [-FAR])
        end = [0] if end == [FAR] else end
    return d.op("Slice", x, start, end, [d.axis(rank)], [step]), rank


def joined(d, x, rank):
    return d.op("Concat", x, d.pick(x, *[n for n, r in d.values if r == rank]), axis=d.axis(rank)), rank


def padded(d, x, rank):
    after = d.op("Abs", d.size()) if d.pick(0, 1) else [d.pick(0, 1)]
    pads = d.op("Concat", [d.pick(0, 1)], after, axis=0)
    return d.op("Pad", x, pads, d.real(d.pick(0, 0, 1.5)), [d.axis(rank)]), rank


def transposed(d, x, rank):
    return d.op("Transpose", x, perm=d.rng.permutation(rank).tolist()), rank


def reshaped(d, x, rank):
    dims = [d.pick([0], d.dim(x, d.axis(rank)), [1], [2]) for _ in range(d.pick(0, 1, min(rank, 2)))]
    dims.insert(d.pick(len(dims), len(dims), 0), [-1])
    return d.op("Reshape", x, d.op("Concat", *dims, axis=0)), len(dims)


def reduced(d, x, rank):
    keep = d.pick(0, 1) if rank > 1 else 1
    kind = d.pick("ReduceSum", "ReduceL1", "ReduceSumSquare")
    return d.op(kind, x, [d.axis(rank) % rank], keepdims=keep), rank - 1 + keep


def expanded(d, x, rank):
    wide = d.op("Unsqueeze", x, [-1])
    return d.op("Expand", wide, d.op("Abs", d.size())), rank + 1


def gathered(d, x, rank):
    last = d.op("Squeeze", d.size())
    indices = d.pick([0], [-1, 0], [1, 2], d.op("Range", d.pick(0, 1), last, d.pick(1, 2)))
    return d.op("Gather", x, indices, axis=d.axis(rank)), rank


def multiplied(d, x, rank):
    if rank < 2:
        return unary(d, x, rank)
    other = d.pick(*[name for name, r in d.values if r == rank])
    return d.op("MatMul", x, d.op("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])), rank


def windowed(d, x, rank):
    if rank > 3:
        return unary(d, x, rank)
    if rank == 1:
        x, rank = d.op("Unsqueeze", x, [0]), 2
    image, sides = d.op("Unsqueeze", x, [1]), rank - 1
    attrs = {"strides": [d.pick(1, 2)] * sides, "pads": [d.pick(0, 1), d.pick(0, 1)] * sides}
    kind, window = d.pick("Conv", "MaxPool", "AveragePool"), [d.pick(2, 3)] * sides
    if kind == "Conv":
        image = d.op(kind, image, d.real(d.rng.normal(size=(1, 1, *window))), **attrs)
    else:
        image = d.op(kind, image, kernel_shape=window, ceil_mode=d.pick(0, 1), **attrs)
    return d.op("Squeeze", image, [1]), rank


def filtered(d, x, rank):
    axis = d.axis(rank) % rank
    others = [other for other in range(rank) if other != axis]
    sums = d.op("ReduceSum", x, others, keepdims=0) if others else x
    return d.op("Compress", x, d.op("Greater", sums, d.real(0.123)), axis=axis), rank


def branched(d, x, rank):
    choice = d.op(d.pick("Less", "Equal"), d.size(), [d.pick(1, 2, 4)])
    return d.op("If", choice, then_branch=d.subgraph((x, rank)), else_branch=d.subgraph((x, rank))), rank


def looped(d, x, rank):
    names = d.name(), d.name(), d.name()
    types = (TensorProto.INT64, []), (TensorProto.BOOL, []), (TensorProto.FLOAT, [None] * rank)
    inputs = [helper.make_tensor_value_info(name, *type_) for name, type_ in zip(names, types, strict=True)]
    trips = d.op("Squeeze", d.op("Min", d.size(), [2]))
    return d.op("Loop", trips, "", x, body=d.subgraph((names[2], rank), inputs, names[1:2])), rank


STEPS = (unary, unary, binary, sliced, sliced, joined, padded, transposed, reshaped, reduced, expanded)
STEPS += (gathered, multiplied, windowed, filtered, branched, looped)


def random_model(seed, steps=4):
    """Takes `x` of [a, b, c] and `y` of [a, d, c]."""
    draft = Draft(seed)
    for _ in range(steps):
        source = draft.pick(draft.values[-1], draft.values[-1], draft.pick(*draft.values))
        draft.values.append(draft.pick(*STEPS)(draft, *source))
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, dims) for n, dims in INPUTS.items()]
    outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, [None] * r) for n, r in draft.values[2:]]
    read = {name for node in draft.nodes for name in node.input}
    ends = [value for value in outputs if value.name not in read or value is outputs[-1]]
    needed, nodes = {value.name for value in ends}, []
    for node in reversed(draft.nodes):
        if node.output[0] in needed:
            nodes.append(node)
            needed.update(node.input)
            needed.update(name for a in node.attribute for inner in a.g.node for name in inner.input)
    graph = helper.make_graph(nodes[::-1], "random", inputs, ends, draft.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


INPUTS = {"x": ["a", "b", "c"], "y": ["a", "d", "c"]}


def random_feeds(sizes, seed):
    rng = np.random.default_rng(seed)
    return {n: rng.normal(size=[sizes[s] for s in dims]).astype(np.float32) for n, dims in INPUTS.items()}
