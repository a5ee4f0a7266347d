"""The zoo's four models."""

from __future__ import annotations

from collections.abc import Callable

import jax
from jax import named_scope

from nnkit.formats.jax import trace
from nnkit.ir import Array, Graph
from nnkit.ir.text.parser import spec
from nnkit.zoo.layers import (
    Initializer,
    Params,
    batch_norm,
    conv,
    dense,
    layer_norm,
    max_pool,
    self_attention,
)


class Model:
    """Call it for its graph. `apply(params, x)` is the JAX function, and `input` is the spec of `x`."""

    def __init__(
        self, apply: Callable[[Params, Array], Array], draw: Callable[..., Params], input: str
    ) -> None:
        self.apply, self.input, self._draw = apply, spec(input), draw
        self.name, self.__doc__ = apply.__name__, apply.__doc__

    def init(self, seed: int = 0) -> Params:
        """Random parameters, as a pytree of NumPy arrays."""
        return self._draw(Initializer(seed))

    def __call__(self, params: Params | None = None) -> Graph:
        return trace(self.apply, self.init() if params is None else params, self.input, const_argnums=0)

    def __repr__(self) -> str:
        return f"<nk.zoo.{self.name}: {self.input}. {self.__doc__} Call it for its graph.>"


def _model(input: str, draw: Callable[[Initializer], Params]) -> Callable[..., Model]:
    return lambda apply: Model(apply, draw, input)


def _mlp_params(new: Initializer) -> Params:
    return {"hidden1": new.dense(784, 128), "hidden2": new.dense(128, 64), "head": new.dense(64, 10)}


@_model("f32[batch, 784]", _mlp_params)
def mlp(params: Params, x: Array) -> Array:
    """Three dense layers that give 10 logits."""
    for name in ("hidden1", "hidden2"):
        with named_scope(name):
            x = jax.nn.relu(dense(params[name], x))
    with named_scope("head"):
        return dense(params["head"], x)


def _convnet_params(new: Initializer) -> Params:
    return {
        "conv1": new.conv(3, 1, 16),
        "conv2": new.conv(3, 16, 32),
        "hidden": new.dense(7 * 7 * 32, 64),
        "head": new.dense(64, 10),
    }


@_model("f32[batch, 28, 28, 1]", _convnet_params)
def convnet(params: Params, x: Array) -> Array:
    """Two convolutions with pools, then two dense layers that give 10 logits."""
    for name in ("conv1", "conv2"):
        with named_scope(name):
            x = max_pool(jax.nn.relu(conv(params[name]["w"], x) + params[name]["b"]))
    with named_scope("hidden"):
        x = jax.nn.relu(dense(params["hidden"], x.reshape(x.shape[0], -1)))
    with named_scope("head"):
        return dense(params["head"], x)


def _resnet_params(new: Initializer) -> Params:
    def block(width: int) -> Params:
        return {
            "expand": new.conv_norm(1, width, 4 * width),
            "depthwise": new.conv_norm(3, 1, 4 * width),
            "project": new.conv_norm(1, 4 * width, width),
        }

    return {
        "stem": new.conv_norm(3, 3, 16),
        "block1": block(16),
        "down": new.conv_norm(3, 16, 32),
        "block2": block(32),
        "block3": block(32),
        "head": new.dense(32, 10),
    }


def _conv_norm(params: Params, name: str, x: Array, stride: int = 1, relu: bool = True) -> Array:
    with named_scope(name):
        x = conv(params[name]["w"], x, stride)
        with named_scope("norm"):
            x = batch_norm(params[name]["norm"], x)
        return jax.nn.relu(x) if relu else x


def _residual_block(params: Params, name: str, x: Array) -> Array:
    with named_scope(name):
        y = _conv_norm(params[name], "expand", x)
        y = _conv_norm(params[name], "depthwise", y)
        return x + _conv_norm(params[name], "project", y, relu=False)


@_model("f32[batch, 32, 32, 3]", _resnet_params)
def resnet(params: Params, x: Array) -> Array:
    """Three residual blocks with depthwise convolutions and BatchNorm that give 10 logits."""
    x = _conv_norm(params, "stem", x)
    x = _residual_block(params, "block1", x)
    x = _conv_norm(params, "down", x, stride=2)
    x = _residual_block(params, "block2", x)
    x = _residual_block(params, "block3", x)
    with named_scope("head"):
        return dense(params["head"], x.mean(axis=(1, 2)))


def _transformer_params(new: Initializer) -> Params:
    return {
        "norm1": new.layer_norm(64),
        "attention": {name: new.dense(64, 64) for name in ("query", "key", "value", "out")},
        "norm2": new.layer_norm(64),
        "mlp": {"up": new.dense(64, 256), "down": new.dense(256, 64)},
    }


@_model("f32[batch, seq, 64]", _transformer_params)
def transformer(params: Params, x: Array) -> Array:
    """One encoder block: self-attention with four heads, then an MLP, each after a LayerNorm."""
    with named_scope("norm1"):
        y = layer_norm(params["norm1"], x)
    with named_scope("attention"):
        x = x + self_attention(params["attention"], y, heads=4)
    with named_scope("norm2"):
        y = layer_norm(params["norm2"], x)
    with named_scope("mlp"):
        return x + dense(params["mlp"]["down"], jax.nn.gelu(dense(params["mlp"]["up"], y)))
