"""RNN, GRU and LSTM: one matrix product for the inputs of all steps, then a scan in each direction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnkit.errors import ShapeError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import lengths_up_to
from nnkit.formats.onnx.ops.activations import NAMED
from nnkit.formats.onnx.ops.control import scan
from nnkit.formats.onnx.ops.quantization import dynamic_quantize
from nnkit.formats.onnx.ops.sources import positions
from nnkit.ir import Value, emit
from nnkit.ops import build
from nnkit.ops.define import require_choice, require_rank
from nnkit.shapes import require_equal, require_same_shape

Activation = Callable[[Value], Value]


@dataclass
class _Layer:
    """The attributes that the three ops share, and the scan that they all run."""

    usual: Sequence[str]  # the activations of one direction
    activations: Sequence[str] = ()
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def run(
        self, cell: Callable[..., list[Value]], x: Value, w: Value, r: Value, bias: Value | None,
        lengths: Value | None, initial: Sequence[Value | None], extras: Sequence[Value] = (),
    ) -> list[Value]:  # fmt: skip
        """`cell(activations, input term, R, *state, *extras)` gives the next state, with h first."""
        require_choice(self.direction, "the direction", ("forward", "reverse", "bidirectional"))
        backwards = [False, True] if self.direction == "bidirectional" else [self.direction == "reverse"]
        for value, role in ((x, "X"), (w, "W"), (r, "R")):
            require_rank(value, role, 3, 3)
        require_equal(r.shape[2], self.hidden_size or r.shape[2], "R must have hidden_size columns")
        x = build.move_axis(x, self.layout, 0)
        states = [state and build.move_axis(state, self.layout, 0) for state in initial]
        size = x.shape[1], r.shape[2]
        for state in filter(None, states):
            require_same_shape(
                state.shape,
                (len(backwards), *size),
                "an initial state must be [directions, batch, hidden]",
            )
        lengths = lengths and lengths_up_to(x.shape[0], lengths)
        running = (
            []
            if lengths is None
            else [positions(x.shape[0], -3, lengths.dtype) < build.unsqueeze(lengths, 1)]
        )
        sides = zip(*(_per_direction(v, len(backwards)) for v in (w, r, bias, *states, *extras)), strict=True)
        results = []
        for reverse, functions, (w, r, b, *rest) in zip(
            backwards, self._functions(len(backwards)), sides, strict=True
        ):
            terms = emit("linear", x, build.transpose(w, (1, 0)), *filter(None, [b]))
            start = [state or build.full(size, 0, x.dtype) for state in rest[: len(states)]]
            fixed = [build.transpose(r, (1, 0)), *rest[len(states) :]]
            step = _step(cell, functions, len(states), masked=bool(running))
            *final, rows = scan(step, start, [terms, *running], fixed, reverse)
            if lengths and any(states):  # in ONNX Runtime, an empty sequence ends in zeros
                final = [emit("where", build.unsqueeze(lengths, 1) > 0, state, 0) for state in final]
            results.append([rows, *final])
        outputs, *finals = zip(*results, strict=True)
        y = build.stack(outputs, 1)
        y = build.move_axis(y, 2, 0) if self.layout else y
        return [y, *(build.stack(final, self.layout) for final in finals)]

    def _functions(self, directions: int) -> list[list[Activation]]:
        """Each activation takes the next alpha and beta from the lists, if it needs them."""
        names, count = self.activations or [*self.usual] * directions, len(self.usual)
        if len(names) < count * directions:
            raise ShapeError(f"there must be {count} activations for each direction, not {len(names)} in all")
        given = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}

        def bound(name: str) -> Activation:
            require_choice(name, "an activation", tuple(NAMED))
            defaults = NAMED[name].__kwdefaults__ or {}
            taken = {key: next(given[key], defaults[key]) for key in given if key in defaults}
            return lambda x: NAMED[name](x, **taken)

        functions = [bound(name.lower()) for name in names]
        return [functions[side * count : (side + 1) * count] for side in range(directions)]

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else emit("clip", x, low=-self.clip, high=self.clip)


def _per_direction(value: Value | None, count: int) -> list[Any]:
    if value is None:
        return [None] * count
    return [build.squeeze(part, 0) for part in (_parts(value, count, 0) if count > 1 else [value])]


def _parts(x: Value, count: int, axis: int = -1) -> Any:
    return emit("split", x, axis=axis, sizes=(x.shape[axis] // count,) * count)


def _step(cell: Callable[..., list[Value]], functions: list[Activation], count: int, masked: bool) -> Any:
    def step(*values: Value) -> list[Value]:
        state, term, (weights, *extras) = values[:count], values[count], values[count + 1 + masked :]
        new = cell(functions, term, weights, *state, *extras)
        if not masked:
            return [*new, new[0]]
        running = values[count + 1]  # past its end, a sequence keeps its state and gives zeros
        kept = [emit("where", running, now, before) for now, before in zip(new, state, strict=True)]
        return [*kept, emit("where", running, new[0], 0)]

    return step


def _summed(bias: Value | None) -> Any:
    """The file has one bias for the input and one for the state."""
    return bias and emit("add", *_parts(bias, 2))


@lowers("control", "onnx.RNN")
def rnn(x: Value, w: Value, r: Value, b: Any = None, lengths: Any = None, h: Any = None, **attrs: Any) -> Any:
    layer = _Layer(["Tanh"], **attrs)

    def cell(functions: list[Activation], term: Value, r: Value, h: Value) -> list[Value]:
        return [functions[0](layer.clipped(term + h @ r))]

    return layer.run(cell, x, w, r, _summed(b), lengths, [h])


@lowers("control", "onnx.GRU")
def gru(
    x: Value, w: Value, r: Value, b: Any = None, lengths: Any = None, h: Any = None, *,
    linear_before_reset: int = 0, **attrs: Any,
) -> Any:  # fmt: skip
    layer = _Layer(["Sigmoid", "Tanh"], **attrs)

    def cell(functions: list[Activation], term: Value, r: Value, h: Value, *bias: Value) -> list[Value]:
        (f, g), (update, reset, new) = functions, _parts(term, 3)
        from_h = _parts(emit("linear", h, r, *bias), 3)
        update, reset = f(layer.clipped(update + from_h[0])), f(layer.clipped(reset + from_h[1]))
        new += reset * from_h[2] if linear_before_reset else (reset * h) @ _parts(r, 3)[2]
        return [(1 - update) * g(layer.clipped(new)) + update * h]

    bias, *inner = _parts(b, 2) if b and linear_before_reset else [_summed(b)]
    return layer.run(cell, x, w, r, bias, lengths, [h], inner)


def _lstm(
    seen: Activation, x: Value, w: Value, r: Value, b: Any = None, lengths: Any = None, h: Any = None,
    c: Any = None, peepholes: Value | None = None, *, input_forget: int = 0, **attrs: Any,
) -> Any:  # fmt: skip
    """`seen` is what happens to `x` and `h` on their way into the matrix products."""
    layer = _Layer(["Sigmoid", "Tanh", "Tanh"], **attrs)

    def cell(
        functions: list[Activation], term: Value, r: Value, h: Value, c: Value, *peeps: Value
    ) -> list[Value]:
        (f, g, squash), terms = functions, _parts(term + seen(h) @ r, 4)  # input, output, forget, cell

        def gate(index: int, memory: Value) -> Value:
            return f(layer.clipped(terms[index] + peeps[index] * memory if peeps else terms[index]))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(layer.clipped(terms[3]))
        return [gate(1, c) * squash(c), c]

    return layer.run(
        cell, seen(x), w, r, _summed(b), lengths, [h, c], _parts(peepholes, 3) if peepholes else ()
    )


@lowers("control", "onnx.LSTM")
def lstm(*inputs: Any, **attrs: Any) -> Any:
    return _lstm(lambda x: x, *inputs, **attrs)


@lowers(
    "control",
    "com.microsoft.DynamicQuantizeLSTM",
    passes_on="activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
)
def dynamic_quantize_lstm(x: Value, w: Value, r: Value, *inputs: Any, **attrs: Any) -> Any:
    """The weights are transposed integers, and their scales and zero points come last."""

    def restored(codes: Value, *parameters: Value) -> Value:
        shaped = (build.reshape(parameter, (codes.shape[0], 1, -1)) for parameter in parameters)
        return build.transpose(emit("dequantize", codes, *shaped), (0, 2, 1))

    w, r = restored(w, *inputs[5:7]), restored(r, *inputs[7:9])
    return _lstm(lambda x: emit("dequantize", *dynamic_quantize(x)), x, w, r, *inputs[:5], **attrs)
