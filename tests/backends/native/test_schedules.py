"""Layers of many kinds under their default schedules and under random legal ones, against NumPy."""

import json
import random
import re

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.native import Native, jit, pool
from nnkit.backends.native.routine import routine_of
from tests.support.core_ops import LAST, feeds
from tests.support.native import ARM, CPUS, SERVER, assert_like_numpy, compiled, graph_of, random_schedule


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
SIZES = [{"n": 13, "m": 9}, {"n": 1, "m": 1}, {"n": 8, "m": 34}]


def check(program):
    for sizes in SIZES:
        assert_like_numpy(program, feeds(program.source_graph, sizes), 1e-4, 1e-4)


@pytest.mark.parametrize("on", CPUS)
@pytest.mark.parametrize("layer", LAYERS)
def test_default_schedules(layer, on):
    program = compiled(graph_of(*LAYERS[layer]), on)
    assert len(program.kernels) == 1
    check(program)


@pytest.mark.parametrize("layer", LAYERS)
def test_no_legal_schedule_changes_the_result(layer, seeds=range(3)):
    graph = graph_of(*LAYERS[layer])
    plain = compiled(graph).kernels["y"].schedule[:0]
    for schedule in (plain, *(random_schedule(plain, random.Random(seed)) for seed in seeds)):
        print(schedule.steps)
        program = compiled(graph, schedules={"y": schedule})
        assert program.kernels["y"].schedule == schedule
        compile(repr(program.kernels["y"].loops), "loops", "exec")
        check(program)


def test_every_beginning_of_a_default_schedule_runs():
    graph = graph_of(*LAYERS["linear"])
    schedule = compiled(graph).kernels["y"].schedule
    for count in range(len(schedule)):
        check(compiled(graph, schedules={"y": schedule[:count]}))
    check(compiled(graph, schedules={"y": schedule.without("vectorize", "parallel")}))


def test_the_schedule_decides_the_machine_code():
    graph = graph_of(*LAYERS["wide linear"])
    fast = nk.compile(graph).kernels["y"]
    slow = nk.compile(graph, schedules={"y": fast.schedule[:0]}).kernels["y"]
    assert "x float>" in fast.source and "x float>" not in slow.source
    assert fast.assembly != slow.assembly
    assert "sums[()] += x[i, k] * w[k, j]" in repr(slow.loops)


@pytest.mark.parametrize(
    ("layer", "steps", "reason"),
    [
        ("product", [("parallel", ("k",))], "k is reduced"),
        ("product", [("vectorize", ("j",))], "Split it first"),
        ("product", [("split", ("j", 8)), ("vectorize", ("j1",))], "must be innermost, but k is inside"),
        ("product", [("split", ("z", 2))], "no loop 'z'. The loops: n, i, j, k"),
        ("product", [("split", ("i", 0))], "whole number from 1"),
        ("product", [("merge", ("both", "j", "k"))], "all be reduced or none"),
        ("product", [("parallel", ("i",)), ("reorder", ("j", "i"))], "stay where they are"),
        (
            "product",
            [("split", ("i", 64)), ("split", ("j", 64)), ("unroll", ("i1",)), ("unroll", ("j1",))],
            "4096 times",
        ),
        ("linear", [("split", ("k", 4, True))], "would count twice"),
        ("scatter", [("split", ("j", 4, True))], "updates its own result"),
        ("product", [("pack", ("y",))], r"\['a', 'b'\]"),
        ("product", [("tile", ())], "not a step"),
        ("running", [("parallel", ("i",))], "depends on the step before"),
        ("running", [("split", ("i", 2)), ("reorder", ("i1", "i0"))], "keep their order"),
        ("top", [("reorder", ("k", "j"))], "needs the whole reduction"),
        ("softmax", [("share", ("k",))], "not the result's"),
    ],
)
def test_an_illegal_step_is_refused_with_its_reason(layer, steps, reason):
    with pytest.raises(nk.NNKitError, match=reason):
        compiled(graph_of(*LAYERS[layer]), schedules={"y": steps})


@pytest.mark.parametrize("name", ["mlp", "convnet", "resnet", "transformer"])
def test_every_kernel_of_the_zoo_compiles_for_arm(name):
    program = nk.compile(getattr(nk.zoo, name)(), backend=Native(cpu=ARM))
    loops = [
        each for kernel in program.kernels for each in (kernel.loops, *(s for _, s in kernel.loops.setup))
    ]
    texts = [jit.assembly(code, ARM) for code in {routine_of(each).code for each in loops}]
    assert any("fmla" in text and ".4s" in text for text in texts)


@pytest.mark.parametrize(
    ("target", "product"), [(ARM, "fmla"), (SERVER, "vfmadd231ps")], ids=["NEON", "AVX-512"]
)
def test_a_tile_of_sums_fits_the_registers_of_other_cpus(target, product):
    kernel = nk.compile(
        graph_of(*LAYERS["wide linear"]), backend=Native(cpu=target), sizes={"n": 96}
    ).kernels["y"]
    innermost = max(kernel.assembly.split("\n.LBB"), key=lambda block: block.count(product))
    assert innermost.count(product) >= 16
    assert not re.search(r"(zmm|\bq)\d+.*\br?sp\b|\br?sp\b.*zmm", innermost)


def test_the_pool_compiles_for_arm():
    assert "isb" in jit.assembly_of(pool.pool_text(ARM.triple), ARM)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30, 3e38])
@pytest.mark.parametrize("layer", ["winograd", "thin conv", "depthwise", "transposed", "transposed image"])
def test_an_outlier_reaches_only_the_results_that_depend_on_it(layer, bad):
    graph = graph_of(*LAYERS[layer])
    (x,) = feeds(graph, {"n": 13, "m": 12})
    x.flat[x.size // 3] = bad
    assert_like_numpy(compiled(graph), [x], 1e-3, 1e-4)


@pytest.mark.parametrize("layer", ["wide linear", "winograd", "depthwise"])
def test_tuning_keeps_the_fastest_schedule_and_remembers_it(layer, tmp_path):
    graph, cache = graph_of(*LAYERS[layer]), tmp_path / "tuning.json"
    options = {"tune": cache, "sizes": dict.fromkeys(graph.symbols, 24)}
    (row,) = nk.compile(graph, **options).tuning.rows
    assert len(row.seconds) >= 4 and min(row.seconds.values()) > 0

    saved, last = json.loads(cache.read_text()), list(row.seconds)[-1]
    next(iter(saved["machines"].values()))[row.layer][last] = 1e-12
    cache.write_text(json.dumps(saved))
    program = nk.compile(graph, **options)
    assert program.tuning.rows[0].winner == last
    assert program.kernels["y"].schedule != nk.compile(graph, sizes=options["sizes"]).kernels["y"].schedule
    check(program)
