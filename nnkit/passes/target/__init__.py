"""Rewrites that make a graph faster on one backend, and not simpler. `nk.compile` adds them."""

from __future__ import annotations

from nnkit.ops.windows import LAST
from nnkit.passes import presets
from nnkit.passes.rule import Rule
from nnkit.passes.target import attention, convs, inference, layout, pools, thin_convs, winograd

METHODS = (
    convs.pointwise_conv_as_matmul,
    convs.depthwise_conv_as_shifts,
    convs.transposed_conv_as_conv,
    thin_convs.neighbours_as_channels,
    winograd.winograd_conv,
    convs.conv_as_matmul,
    convs.conv_1d_as_2d,
)
"""The ways to run a layer. Each takes `forced=`, so that tuning can overrule its sense of what pays."""

_OTHERS = (pools.max_pool_as_shifts, attention.attention_divides_last)
_INEXACT = (thin_convs.neighbours_as_channels, winograd.winograd_conv, attention.attention_divides_last)


def layout_rules(wanted: str) -> list[Rule]:
    """Move convolutions and pools to a layout, and cancel the transposes between them."""
    move = layout.channels_last if wanted == LAST else layout.channels_first
    return [move, *presets.select(["basic", "chains", "layout"])]


def rules_for(device: str, exact: bool) -> list[Rule]:
    """XLA's target rules. `exact` leaves out any that treat huge or infinite values differently."""
    if device != "cpu":
        return []  # none has been measured on a GPU
    rules = (*layout_rules(LAST), layout.transpose_weights_once, *METHODS, *_OTHERS)
    return [rule for rule in rules if not (exact and rule in _INEXACT)]
