"""A small convnet with random weights, as two TensorFlow Lite files: float32 and int8.

A file is a FlatBuffer: tables that are written leaves first, and point to each other by offset.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import tflite

import nnkit as nk

_CHANNELS = (3, 16, 32, 64, 64)
_CLASSES = 2
_OPS = ("CONV_2D", "MEAN", "FULLY_CONNECTED")


def write_pair(folder: Path, images: np.ndarray) -> tuple[Path, Path]:
    """The int8 file takes the range of each value from a run of the float file on `images`."""
    paths = folder / "tiny_float.tflite", folder / "tiny_int8.tflite"
    paths[0].write_bytes(_convnet(_Writer({}), images.shape[1]))
    names = [node.output.name for node in nk.load(paths[0], lower=False).nodes]
    seen = nk.compile(nk.load(paths[0]), backend="numpy").run({"image": images}, outputs=names)
    paths[1].write_bytes(_convnet(_Writer({"image": images, **seen}), images.shape[1]))
    return paths


class _Writer:
    """Collects tensors and operators. With `samples` of the values, by name, it writes them as int8."""

    def __init__(self, samples: dict[str, np.ndarray]) -> None:
        self.samples, self.builder = samples, flatbuffers.Builder()
        self.buffers = [self.table("Buffer")]  # the empty one, for all that is not constant
        self.tensors: list[int] = []
        self.operators: list[int] = []
        self.scales: dict[int, float] = {}

    def value(self, name: str, shape: Sequence[int]) -> int:
        if not self.samples:
            return self._tensor(name, shape, "float32")
        low, high = min(self.samples[name].min(), 0), max(self.samples[name].max(), 0)
        scale = (high - low) / 255
        return self._tensor(name, shape, "int8", scale=scale, zero=round(-128 - low / scale))

    def weights(self, name: str, w: np.ndarray, x: int) -> list[int]:
        """A layer's weights and its bias, which is zero. `x` is the layer's input."""
        bias = np.zeros(len(w))
        if not self.samples:
            return [self.constant(f"{name}/w", w, "float32"), self.constant(f"{name}/b", bias, "float32")]
        scale = abs(w).max() / 127
        return [
            self.constant(f"{name}/w", np.round(w / scale), "int8", scale),
            self.constant(f"{name}/b", bias, "int32", scale * self.scales[x]),
        ]

    def constant(self, name: str, array: np.ndarray, dtype: str, scale: float = 0) -> int:
        self.buffers.append(self.table("Buffer", Data=array.astype(dtype).ravel().view("uint8")))
        return self._tensor(name, array.shape, dtype, len(self.buffers) - 1, scale)

    def operator(self, op: str, inputs: list[int], output: int, options: str, **fields: Any) -> int:
        operator = self.table(
            "Operator",
            OpcodeIndex=_OPS.index(op),
            Inputs=np.int32(inputs),
            Outputs=np.int32([output]),
            BuiltinOptionsType=getattr(tflite.BuiltinOptions, options),
            BuiltinOptions=self.table(options, **fields),
        )
        self.operators.append(operator)
        return output

    def finish(self, first: int, last: int) -> bytes:
        numbers = [getattr(tflite.BuiltinOperator, op) for op in _OPS]
        codes = [self.table("OperatorCode", DeprecatedBuiltinCode=n, BuiltinCode=n) for n in numbers]
        ends = {"Inputs": np.int32([first]), "Outputs": np.int32([last])}
        graph = self.table("SubGraph", Tensors=self.tensors, Operators=self.operators, **ends)
        model = self.table("Model", Version=3, OperatorCodes=codes, Subgraphs=[graph], Buffers=self.buffers)
        self.builder.Finish(model, b"TFL3")
        return bytes(self.builder.Output())

    def table(self, kind: str, **fields: Any) -> int:
        stored = {name: self._stored(field) for name, field in fields.items()}
        getattr(tflite, f"{kind}Start")(self.builder)
        for name, field in stored.items():
            getattr(tflite, f"{kind}Add{name}")(self.builder, field)
        return getattr(tflite, f"{kind}End")(self.builder)

    def _tensor(
        self, name: str, shape: Sequence[int], dtype: str, buffer: int = 0, scale: float = 0, zero: int = 0
    ) -> int:
        fields = {"Name": name, "Shape": np.int32(shape), "Type": getattr(tflite.TensorType, dtype.upper())}
        if scale:
            self.scales[len(self.tensors)] = scale
            grid = {"Scale": np.float32([scale]), "ZeroPoint": np.int64([zero])}
            fields["Quantization"] = self.table("QuantizationParameters", **grid)
        self.tensors.append(self.table("Tensor", Buffer=buffer, **fields))
        return len(self.tensors) - 1

    def _stored(self, field: Any) -> int:
        """A number as it is. Text, an array or a list of tables is written first, and gives its offset."""
        if isinstance(field, str):
            return self.builder.CreateString(field)
        if isinstance(field, np.ndarray):
            return self.builder.CreateNumpyVector(field)
        if not isinstance(field, list):
            return field
        self.builder.StartVector(4, len(field), 4)
        for table in reversed(field):
            self.builder.PrependUOffsetTRelative(table)
        return self.builder.EndVector()


def _convnet(file: _Writer, side: int) -> bytes:
    random = np.random.default_rng(0)
    halving = {"StrideH": 2, "StrideW": 2, "FusedActivationFunction": tflite.ActivationFunctionType.RELU}
    x = image = file.value("image", (1, side, side, _CHANNELS[0]))
    for index, (before, after) in enumerate(pairwise(_CHANNELS), start=1):
        name, side = f"conv{index}", (side + 1) // 2
        weights = file.weights(name, random.normal(0, np.sqrt(2 / (9 * before)), (after, 3, 3, before)), x)
        result = file.value(name, (1, side, side, after))
        x = file.operator("CONV_2D", [x, *weights], result, "Conv2DOptions", **halving)
    axes = file.constant("pool/axes", np.array([1, 2]), "int32")
    x = file.operator("MEAN", [x, axes], file.value("pool", (1, _CHANNELS[-1])), "ReducerOptions")
    weights = file.weights("scores", random.normal(0, 0.2, (_CLASSES, _CHANNELS[-1])), x)
    scores = file.value("scores", (1, _CLASSES))
    file.operator("FULLY_CONNECTED", [x, *weights], scores, "FullyConnectedOptions")
    return file.finish(image, scores)
