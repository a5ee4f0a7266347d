"""One layer for each kind of schedule, as the inputs and the body of a graph."""

from tests.support.core_ops import LAST


def window(stride=1, pad=1, gap=1, axes=2):
    return f"strides={(stride,) * axes}, pads={((pad, pad),) * axes}, dilations={(gap,) * axes}, {LAST}"


def conv(shape, channels, op="conv", more="", **geometry):
    axes = len(shape) - 2
    return (
        f"x: f32[2, {'n, m' if axes == 2 else 'n'}, {channels}]",
        f"w: f32{list(shape)} = const; y = {op}(x, w, {window(axes=axes, **geometry)}{more})",
    )


LAYERS = {
    "linear": (
        "x: f32[n, m, 19]",
        'w: f32[19, 37] = const; b: f32[37] = const; y = linear(x, w, b, activation="gelu")',
    ),
    "wide linear": ("x: f32[n, 300]", "w: f32[300, 200] = const; y = linear(x, w)"),
    "one row": ("x: f32[40]", "w: f32[40, 75] = const; y = linear(x, w)"),
    "product": ("a: f32[2, n, m], b: f32[m, n]", "c = matmul(a, b); y = relu(c); return c, y"),
    "gram": ("a: f32[n, m]", "t = transpose(a, perm=(1, 0)); y = matmul(a, t)"),
    "doubles": ("a: f64[n, m], b: f64[m, 11]", "y = matmul(a, b)"),
    "integers": ("a: i32[n, m], b: i32[m, 11]", "y = matmul(a, b)"),
    "heads": (
        "x: f32[n, 8]",
        "w: f32[8, 48] = const; h = linear(x, w); r = reshape(h, shape=(n, 3, 16)); "
        "y = transpose(r, perm=(1, 0, 2))",
    ),
    "thin conv": conv((5, 5, 3, 10), 3, stride=2, pad=2),
    "pointwise conv": conv((1, 1, 7, 20), 7, pad=0),
    "dilated conv": conv((3, 3, 5, 17), 5, gap=2, pad=2),
    "winograd": conv((3, 3, 19, 21), 19, more=', activation="relu"'),
    "depthwise": conv((3, 3, 1, 13), 13, more=", groups=13"),
    "wide depthwise": conv((7, 7, 1, 16), 8, more=", groups=8", stride=2, pad=3),
    "grouped": conv((3, 3, 4, 24), 12, more=", groups=3"),
    "signal": conv((5, 6, 1), 6, gap=3, pad=6),
    "transposed": conv((5, 9, 6), 6, "conv_transpose", stride=3),
    "transposed image": conv((4, 4, 8, 5), 5, "conv_transpose", stride=2),
    "pool": ("x: f32[2, n, m, 11]", f"y = max_pool(x, window=(3, 3), {window(2)})"),
    "mean": ("x: f32[2, n, m, 11]", f"y = avg_pool(x, window=(3, 3), {window(2)})"),
    "softmax": ("x: f32[n, m]", "e = neg(x); s = softmax(e, axis=1); y = sqrt(s)"),
    "columns": ("x: f32[n, m, 5]", "y = softmax(x, axis=0)"),
    "norm": ("x: f32[2, n, m], s: f32[m]", "y = layer_norm(x, s, axes=(1, 2))"),
    "attention": (
        "q: f32[2, 3, n, 6], k: f32[2, 1, m, 6], v: f32[2, 1, m, 10], mask: f32[n, m]",
        "y = attention(q, k, v, mask, scale=0.4)",
    ),
    "sum": ("x: f32[n, 3, m]", "s = mul(x, x); y = reduce_sum(s, axes=(0, 2))"),
    "argmax": ("x: f32[n, m]", "y = argmax(x, axis=1)"),
    "running": ("x: f32[n, m]", "y = cumulative(x, axis=0)"),
    "top": ("x: f32[n, m, 9]", "y, z = top_k(x, k=3, axis=2)"),
    "scatter": ("x: f32[3, n], i: i64[m, 1], u: f32[m, n]", 'y = scatter_nd(x, i, u, combine="add")'),
    "gather": ("x: f32[n, 3], i: i64[m]", "g = gather(x, i, axis=1); y = exp(g)"),
    "views": (
        "x: f32[n, m]",
        "p = pad(x, pads=((1, 0), (2, 3)), value=2); r = reshape(p, shape=(m + 5, n + 1)); y = tanh(r)",
    ),
}
