"""The backend inside a program: placement, conv methods, sources, sizes, threads and real models."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import nnkit as nk
from nnkit.backends.opencl import OpenCL, pocl
from nnkit.backends.opencl.device import open_device
from nnkit.backends.opencl.emitter import Source
from nnkit.ir.text.parser import parse_example
from nnkit.runtime.examples import generate
from tests.support import models
from tests.support.opencl import Constant, normal, one_node, require_device

require_device()

BLOCK = """graph block(x: f32[batch, 32, height, width]) {
  w: f32[40, 32, 3, 3] = const
  y = conv(x, w, strides=(1, 1), pads=((1, 1), (1, 1)), dilations=(1, 1))
  z = softmax(y, axis=1)
  return z
}"""


def conv(channels=32, size=12, window=3, stride=1, groups=1, kind=Constant):
    x, w = normal(1, channels, size, size), normal(channels, channels // groups, window, window)
    attrs = {"strides": (stride, stride), "pads": ((0, 0), (0, 0)), "dilations": (1, 1), "groups": groups}
    return one_node("conv", x, kind(w), **attrs)


@pytest.mark.parametrize(
    ("layer", "hint", "expected"),
    [
        ({}, None, "method winograd: the default"),
        ({"channels": 8}, None, "method direct: the default"),
        ({"size": 7}, None, "method direct: the default"),
        ({"window": 1}, None, "method gemm: the default"),
        ({"groups": 32}, None, "method direct: the default for a depthwise conv"),
        ({}, "gemm", "method gemm: as hinted"),
        ({}, {"conv": "direct"}, "method direct: as hinted"),
        ({"window": 5}, "winograd", "winograd was hinted, but it needs a 3x3 window, not 5x5"),
        ({"stride": 2}, "winograd", "it needs strides of 1, not (2, 2)"),
        ({"groups": 2}, "winograd", "it needs one group, not 2"),
        ({"kind": np.asarray}, "winograd", "it needs a constant filter"),
    ],
)
def test_the_conv_method_and_its_reason_are_visible(layer, hint, expected):
    program = nk.compile(conv(**layer)[0], backend=OpenCL(conv=hint), exact=False)
    assert expected in program.placement["conv"].reason
    assert expected in program.source("conv").splitlines()[0]
    assert ("own_products" in program.source("conv")) == expected.startswith("method winograd")
    assert ("own_rows" in program.source("conv")) == (hint == "gemm")


@pytest.mark.parametrize("hint", [None, "winograd"])
def test_exact_keeps_an_infinity(hint):
    graph, (x,) = conv()
    x[0, 0, 5, 5] = np.inf
    y = nk.compile(graph, backend=OpenCL(conv=hint))(x)
    assert np.isinf(y[0, :, 3:6, 3:6]).all()
    assert np.isfinite(y).sum() == y.size - 32 * 9


def test_a_hint_reaches_a_conv_that_was_fused_and_moved_to_another_layout():
    graph = parse_example(BLOCK.replace("softmax(y, axis=1)", "relu(y)"))
    program = nk.compile(graph, backend=OpenCL(conv={"y": "gemm"}))
    assert "method gemm: as hinted" in program.placement["y"].reason


def test_a_hint_for_no_conv_is_reported():
    with pytest.warns(UserWarning, match="'cnov'.*'conv'"):
        nk.compile(conv()[0], backend=OpenCL(conv={"cnov": "gemm"}))(*conv()[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"conv": "fft"}, "no conv method 'fft'.*'direct', 'gemm', 'winograd'"),
        ({"conv": {"a": "fast"}}, "no conv method 'fast'"),
        ({"device": 99}, "no OpenCL device 99. Choose from opencl:0"),
        ({"device": -1}, "no OpenCL device -1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(nk.NNKitError, match=message):
        OpenCL(**options)


def test_a_launch_that_the_driver_refuses_names_the_device():
    device = open_device(0)
    parameters = "global int *a, global int *b, long c, global int *d, long e, global int *f"
    kernel = device.kernel(Source("idle", f"kernel void idle({parameters}) {{}}", 0))
    with pytest.raises(nk.NNKitError, match="could not run a kernel"):
        device.launch(kernel, 1, 2**30, [None, None, 0, None, 0, None])  # no group is so large


def test_the_product_that_stands_for_a_division_is_exact():
    source = Source("", "", 0, divisors=(0,))
    for divisor in (1, 2, 3, 7, 64, 641, 2**31 - 1, 2**32 + 1, 2**62 + 1):
        _, inverse, shift = source.table([divisor])
        for x in (0, divisor - 1, divisor, 2**63 - 1, (2**63 - 1) // divisor * divisor - 1):
            assert 2 * x * inverse >> 64 >> shift == x // divisor


def test_a_buffer_past_the_devices_limit_is_refused():
    graph = nk.parse(
        "graph(x: f32[n]) { y = tile(x, repeats=(1000000000,))\n z = reduce_sum(y, axes=(0,))\n return z }"
    )
    with pytest.raises(nk.NNKitError, match=r"needs a buffer of .* allows"):
        nk.compile(graph, backend="opencl", optimize=False)(normal(1000))


def test_without_pyopencl_the_error_gives_the_install_command():
    code = "import sys; sys.modules['pyopencl'] = None; from nnkit.backends.opencl import OpenCL; OpenCL()"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "UnsupportedError" in result.stderr
    assert "pip install pyopencl" in result.stderr


def test_a_pocl_that_does_not_know_the_cpu_is_declined_with_the_fix():
    def device(cpu):
        platform = SimpleNamespace(version="OpenCL 3.0 PoCL 3.1  Linux, Release, LLVM 14.0.6, DISTRO")
        return SimpleNamespace(
            platform=platform, version=f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-linux-gnu-{cpu}"
        )

    assert re.search("does not know this CPU.*apt install", pocl.objection(device("generic")))
    assert pocl.objection(device("haswell")) is None


def test_it_imports_no_llvm():
    code = """import sys, nnkit as nk
nk.compile(nk.parse("graph g(x: f32[]) { y = exp(x)\\n return y }"), backend="opencl")(0.0)
assert not {"llvmlite", "jax"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_without_a_linker_the_process_survives(tmp_path):
    code = """import nnkit as nk
try:
    print(nk.compile(nk.parse("graph g(x: f32[]) { y = exp(x)\\n return y }"), backend="opencl")(0.0))
except nk.NNKitError as error:
    print(error)"""
    env = {**os.environ, "PATH": "", "POCL_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, env=env)
    assert "binutils" in result.stdout or result.stdout == "1.0\n"  # other drivers link by themselves


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "reason"),
    [
        ("nonzero", [normal(3)], {}, "needs its data on the host"),
        ("neg", [np.ones(3, np.complex64)], {}, "it has no loops for complex64"),
        ("einsum", [normal(3)] * 3, {"equation": "a,a,a->a"}, "pairs of products"),
    ],
)
def test_what_it_cannot_run_falls_to_the_next_backend(op, operands, attrs, reason):
    program = nk.compile(one_node(op, *operands, **attrs)[0], backend=["opencl", "numpy"], optimize=False)
    assert program.placement[op].backend == "numpy"
    assert reason in program.placement[op].declined["opencl"]


def test_no_name_from_the_model_enters_the_source():
    graph = nk.parse('graph g("*/ evil": f32[4]) { "#evil" = exp("*/ evil")\n return "#evil" }')
    program = nk.compile(graph, backend="opencl")
    np.testing.assert_allclose(program(np.zeros(4, np.float32)), 1)
    assert "KERNEL void" in program.source("#evil")
    assert "evil" not in program.source("#evil")


def test_an_op_that_decomposes_runs_as_several_kernels():
    @nk.op("opencl_test.centred_gram")
    def centred_gram(x):
        x = x - x.mean(axis=0)
        return x.T @ x * np.arange(5, dtype=np.float32)

    program, x = nk.compile(nk.trace(centred_gram, nk.spec("f32[n, 5]")), backend="opencl"), normal(9, 5)
    (node,) = program.graph.nodes
    assert program.source(node).count("KERNEL void") == len(program.kernels) > 1
    np.testing.assert_allclose(program(x), np.cov(x.T) * 8 * np.arange(5), atol=1e-5)


def test_its_kernels_can_be_seen_and_scheduled(tmp_path):
    graph, (a, b) = one_node("matmul", normal(7, 5), normal(5, 19))
    usual = nk.compile(graph, backend="opencl", tune=tmp_path / "tuning.json").kernels["matmul"]
    mine = usual.schedule[:0].merge("int", "i", "j").split("int", 6).reorder("k", "int1").vectorize("int1")
    program = nk.compile(graph, backend="opencl", schedules={"matmul": mine})
    assert "int0_" in program.kernels["matmul"].source and "int0_" not in usual.source
    np.testing.assert_allclose(program(a, b), a @ b, atol=1e-5)
    with pytest.raises(nk.NNKitError, match=r"kernel\.source"):
        _ = usual.assembly


def test_new_sizes_build_no_kernels_and_upload_no_weights():
    graph = parse_example(BLOCK)
    program, reference = nk.compile(graph, backend="opencl"), nk.compile(graph, backend="numpy")
    program(normal(1, 32, 12, 12))
    builds = len(open_device(0).kernels)
    for shape in [(3, 32, 11, 17), (0, 32, 12, 12), (1, 32, 25, 4)]:
        np.testing.assert_allclose(program(normal(*shape)), reference(normal(*shape)), atol=1e-4, strict=True)
    assert len(open_device(0).kernels) == builds
    assert len(program.contexts["opencl"].constants) == 1


def test_tied_weights_are_packed_once_in_each_direction():
    graph = parse_example("""graph tied(x: f32[2, 400]) {
      w: f32[400, 500] = const
      t = transpose(w, perm=(1, 0))
      h = matmul(x, w)
      y = matmul(h, t)
      return y
    }""")
    program, w = nk.compile(graph, backend="opencl"), graph.constants["w"]
    assert [node.op for node in program.graph.nodes] == ["matmul", "matmul"]
    models.assert_matches(program(normal(2, 400)), normal(2, 400) @ w @ w.T)


def test_programs_that_share_a_backend_run_from_several_threads():
    graph, backend = parse_example(BLOCK), OpenCL()
    programs = [nk.compile(graph, backend=backend) for _ in range(2)]
    inputs = [normal(1, 32, 8 + i % 5, 12, seed=i) for i in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: programs[i % 2](inputs[i]), range(40)))
    for x, y in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(y, programs[0](x))


def test_a_program_is_usable_after_a_bad_index():
    graph, _ = one_node("gather", Constant(np.float32([5, 6, 7])), np.int64([0]), axis=0)
    program = nk.compile(graph, backend="opencl")
    with pytest.raises(nk.NNKitError, match="index 3 is out of range"):
        program(np.int64([3]))
    assert program(np.int64([-1])) == 7


def assert_takes_most_nodes(program):
    nodes = [node for node in program.graph.nodes if node.op != "identity"]
    left = [node.op for node in nodes if program.placement[node.name].backend != "opencl"]
    assert len(left) < len(nodes) / 4
    assert not {"conv", "matmul", "linear", "attention", "einsum"} & set(left)


@pytest.mark.parametrize("name", ["resnet50", "minilm", "mobilenet"])
def test_real_models_match_onnx_runtime(name, model_path):
    pytest.importorskip("onnxruntime")
    program = nk.compile(nk.load(model_path(name)), backend=["opencl", "numpy"])
    assert_takes_most_nodes(program)
    for feeds in (models.feeds(name), models.feeds(name, second_size=True)):
        expected = models.onnx_runtime(model_path(name), feeds)
        for output, result in program.run(feeds).items():
            models.assert_matches(result, expected[output], name)


@pytest.mark.parametrize("name", nk.zoo.__all__)
def test_the_zoo_matches_xla(name):
    graph = getattr(nk.zoo, name)()
    program, feeds = nk.compile(graph, backend=["opencl", "numpy"]), generate(graph)
    assert_takes_most_nodes(program)
    expected = nk.compile(graph, optimize=False).run(feeds)
    for output, result in program.run(feeds).items():
        models.assert_matches(result, expected[output])
