"""The layers of the zoo's models: for each, a function and a way to draw its parameters."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nnkit.ir import Array

Params = dict[str, Any]


class Initializer:
    """Draws parameters from one seed, scaled so that activations keep their size."""

    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def normal(self, *shape: int, mean: float = 0, spread: float = 0.1) -> Array:
        return self.random.normal(mean, spread, shape).astype(np.float32)

    def dense(self, inputs: int, outputs: int) -> Params:
        return {"w": self.normal(inputs, outputs, spread=inputs**-0.5), "b": self.normal(outputs)}

    def filter(self, size: int, inputs: int, outputs: int) -> Array:
        return self.normal(size, size, inputs, outputs, spread=math.sqrt(2 / (size * size * inputs)))

    def conv(self, size: int, inputs: int, outputs: int) -> Params:
        return {"w": self.filter(size, inputs, outputs), "b": self.normal(outputs)}

    def layer_norm(self, width: int) -> Params:
        return {"scale": self.normal(width, mean=1), "bias": self.normal(width)}

    def conv_norm(self, size: int, inputs: int, outputs: int) -> Params:
        statistics = {"mean": self.normal(outputs), "variance": self.normal(outputs, mean=1) ** 2}
        return {"w": self.filter(size, inputs, outputs), "norm": self.layer_norm(outputs) | statistics}


def dense(params: Params, x: Array) -> Array:
    return x @ params["w"] + params["b"]


def conv(w: Array, x: Array, stride: int = 1) -> Array:
    """Channels come last. A filter that takes one channel is applied to each channel: it is depthwise."""
    return jax.lax.conv_general_dilated(
        x,
        w,
        window_strides=(stride, stride),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // w.shape[2],
    )


def max_pool(x: Array) -> Array:
    return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")


def batch_norm(params: Params, x: Array) -> Array:
    """With stored statistics, as at inference."""
    return (x - params["mean"]) * (params["scale"] / jnp.sqrt(params["variance"] + 1e-5)) + params["bias"]


def layer_norm(params: Params, x: Array) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / jnp.sqrt(variance + 1e-5) * params["scale"] + params["bias"]


def self_attention(params: Params, x: Array, heads: int) -> Array:
    batch, length, width = x.shape

    def by_head(name: str) -> Array:
        with jax.named_scope(name):
            return dense(params[name], x).reshape(batch, length, heads, width // heads).swapaxes(1, 2)

    query, key, value = by_head("query"), by_head("key"), by_head("value")
    scores = query @ key.swapaxes(2, 3) / math.sqrt(width // heads)
    mixed = (jax.nn.softmax(scores) @ value).swapaxes(1, 2).reshape(batch, length, width)
    with jax.named_scope("out"):
        return dense(params["out"], mixed)
