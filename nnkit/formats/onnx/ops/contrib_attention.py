"""The attention ops of ONNX Runtime's `com.microsoft` domain."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from nnkit.errors import UnsupportedError
from nnkit.formats.dialects import lowers
from nnkit.formats.onnx.dialect import Ints, ints, never_negative
from nnkit.formats.onnx.ops.attention import (
    after,
    attend,
    causal,
    join_heads,
    masked,
    rotary_embedding,
    rotate,
    split_heads,
)
from nnkit.formats.onnx.ops.sources import positions
from nnkit.ir import Value, emit
from nnkit.ops import build
from nnkit.shapes import Size, maximum, same

# ONNX Runtime's optimiser writes these out. Its epsilons, in turn, concern only inputs that are refused.
_GROUPED_DEFAULTS = {
    "causal": 1, "k_quant_type": "NONE", "kv_cache_bit_width": 0, "qk_output": 0, "sliding_window_cache": 0,
    "softcap": 0, "v_quant_type": "NONE",
}  # fmt: skip
_GROUPED_EPSILONS = "q_norm_epsilon k_norm_epsilon qk_norm_epsilon"


def _require_unused(**options: Any) -> None:
    for name, option in options.items():
        if option:
            raise UnsupportedError(
                f"{name} is not supported. Load the model from before ONNX Runtime fused it"
            )


def _score_bias(
    q: Value, keys: Size, past: Size, bias: Value | None, mask: Value | None, fill: float, unidirectional: int
) -> Value | None:
    """A mask holds 0 for each padding key or, if it has rank 1, the ends and then perhaps the starts."""
    batch, _, queries, _ = q.shape
    if mask is not None:
        if mask.rank > 1:
            allowed = build.unsqueeze(mask, *range(1, 5 - mask.rank)) > 0
        else:
            bounds, key = build.reshape(mask, (-1, batch, 1, 1, 1)), positions(keys, dtype=mask.dtype)
            end, *start = emit("split", bounds, axis=0, sizes=(1,) * (1 if same(mask.size, batch) else 2))
            allowed = build.squeeze((key < end) & (key >= start[0]) if start else key < end, 0)
        penalty = masked(None, allowed, fill, q.dtype)
        bias = bias + penalty if bias else penalty
    if not unidirectional:
        return bias
    allowed = causal(queries, keys, past)
    if not same(keys, past + queries):  # ONNX Runtime lets the last query see every key
        allowed = allowed | (positions(queries, -2) >= queries - 1)
    return masked(bias, allowed, -math.inf, q.dtype)


@lowers("attention", "com.microsoft.Attention")
def packed_attention(
    x: Value, weights: Value, bias: Value | None = None, mask: Value | None = None, past: Value | None = None,
    score_bias: Value | None = None, past_length: Value | None = None, *, num_heads: int, scale: float = 0.0,
    qkv_hidden_sizes: Ints = (), unidirectional: int = 0, mask_filter_value: float = -10000.0,
    do_rotary: int = 0, rotary_embedding_dim: int = 0, past_present_share_buffer: int = 0, outputs: int,
) -> list[Value]:  # fmt: skip
    _require_unused(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
    sizes = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    parts = emit("split", emit("linear", x, weights, *filter(None, [bias])), axis=2, sizes=sizes)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    if past:
        old = emit("split", past, axis=0, sizes=(1, 1))
        k, v = after(build.squeeze(old[0], 0), k), after(build.squeeze(old[1], 0), v)
    cached = k.shape[2] - q.shape[2]
    score_bias = _score_bias(q, k.shape[2], cached, score_bias, mask, mask_filter_value, unidirectional)
    y = join_heads(attend(q, k, v, score_bias, scale))
    return [y, build.stack([k, v], 0)] if outputs > 1 else [y]


@lowers("attention", "com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Value, k: Value | None = None, v: Value | None = None, bias: Value | None = None,
    mask: Value | None = None, score_bias: Value | None = None, past_key: Value | None = None,
    past_value: Value | None = None, *shared: Any, num_heads: int, scale: float = 0.0,
    unidirectional: int = 0, mask_filter_value: float = -10000.0,
) -> list[Value]:  # fmt: skip
    _require_unused(**{"packing keys with values": k is None or v is None, "a shared cache": any(shared)})
    assert k is not None and v is not None
    if bias:
        widths = (q.shape[2], q.shape[2], bias.size - 2 * q.shape[2])
        parts = zip((q, k, v), emit("split", bias, axis=0, sizes=widths), strict=True)
        q, k, v = (x + part if x.rank == 3 else x for x, part in parts)  # split heads come with their bias
    q, k, v = (split_heads(x, num_heads) for x in (q, k, v))
    k, v = after(past_key, k), after(past_value, v)
    cached = past_key.shape[2] if past_key else 0
    score_bias = _score_bias(q, k.shape[2], cached, score_bias, mask, mask_filter_value, unidirectional)
    return [join_heads(attend(q, k, v, score_bias, scale)), k, v]


@lowers("attention", "com.microsoft.GroupQueryAttention", only=_GROUPED_DEFAULTS, ignores=_GROUPED_EPSILONS)
def group_query_attention(
    q: Value, k: Any, v: Any, past_key: Value | None, past_value: Value | None, last: Value, total: Value,
    cos: Any = None, sin: Any = None, position_ids: Value | None = None, score_bias: Value | None = None,
    *others: Any, num_heads: int, kv_num_heads: int, scale: float = 0.0, local_window_size: int = -1,
    do_rotary: int = 0, rotary_interleaved: int = 0, smooth_softmax: int = 0,
) -> list[Value]:  # fmt: skip
    """`last` is the position of each example's last token, and the cache has room for `total` tokens."""
    _require_unused(smooth_softmax=smooth_softmax > 0, **{"an input after the bias": any(others)})
    if k is None:
        counts = (num_heads, kv_num_heads, kv_num_heads)
        q, k, v = emit("split", split_heads(q, sum(counts)), axis=1, sizes=counts)
    q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    batch, _, queries, _ = q.shape
    room = maximum(ints(total)[0], past_key.shape[2] if past_key else 0)
    last = build.reshape(build.cast(last, np.int64), (batch, 1))
    at = emit("maximum", last - (queries - 1), 0) + positions(queries)
    if do_rotary and position_ids:  # for the first prompt, only the first one counts
        counted = build.slice_axis(build.reshape(position_ids, (-1,)), 0, 0, 1) + positions(queries)
        position_ids = never_negative(emit("where", emit("equal", total, queries), counted, position_ids))
    if do_rotary:
        cos, sin = (emit("gather", table, position_ids or at, axis=0) for table in (cos, sin))
        q, k = (rotate(x, cos, sin, rotary_interleaved) for x in (q, k))
    at = build.unsqueeze(at, 1, 3)

    def cached(past: Value | None, new: Value) -> Any:
        past = past or build.full((*new.shape[:2], 0, new.shape[3]), 0, new.dtype)
        grown = emit("pad", past, pads=((0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)))
        return emit("scatter_elements", grown, build.broadcast(at, new.shape), new, axis=2)

    k, v, key = cached(past_key, k), cached(past_value, v), positions(room)
    at = emit("minimum", at, build.unsqueeze(last, 1, 3))  # a short prompt's padding sees what its end sees
    allowed = (key <= at) & (key > at - local_window_size) if local_window_size > 0 else key <= at
    return [join_heads(attend(q, k, v, masked(score_bias, allowed, -math.inf, q.dtype), scale)), k, v]


@lowers("attention", "com.microsoft.RotaryEmbedding", passes_on="interleaved rotary_embedding_dim")
def rotary(
    x: Value, position_ids: Value, cos: Value, sin: Value, *, num_heads: int = 0, scale: float = 1.0,
    is_packed_batching: int = 0, **attrs: Any,
) -> Value:  # fmt: skip
    _require_unused(scale=scale != 1, is_packed_batching=is_packed_batching)
    if position_ids.rank < 2:  # only the first position is given
        position_ids = build.reshape(position_ids, (1, 1)) + positions(x.shape[-2])
    num_heads = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(x, cos, sin, position_ids, num_heads=num_heads, **attrs)
