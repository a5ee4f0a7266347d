"""nnkit beside LiteRT and TensorFlow: `python -m benchmarks.edge [FILE.tflite ...] [--keras [NAME ...]]`.

Without files, it times the MLPerf Tiny models. `--keras` needs TensorFlow. The peers get two threads and
their fastest kernels, and take turns with nnkit in processes of their own.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import nnkit as nk
from benchmarks.latency import Contender, cpu_name, open_nnkit, print_header, print_row, race, ratios
from nnkit.runtime.examples import generate
from tests.support import models

THREADS = 2
KERAS_SIZES = {"MobileNetV2": 224, "ResNet50": 224, "InceptionV3": 299}


def open_litert(path):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path, num_threads=THREADS)
    interpreter.allocate_tensors()
    inputs = {detail["name"]: detail["index"] for detail in interpreter.get_input_details()}
    output = interpreter.get_output_details()[0]["index"]

    def run(feeds):
        for name, array in feeds.items():
            interpreter.set_tensor(inputs[name], array)
        interpreter.invoke()
        return interpreter.get_tensor(output)

    return run


def open_tensorflow(path):
    import tensorflow as tf

    graph = tf.Graph()
    with graph.as_default():
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(Path(path).read_bytes()), name="")
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=THREADS)
    run = tf.compat.v1.Session(graph=graph, config=config).make_callable("Identity:0", ["x:0"])
    return lambda feeds: run(feeds["x"])


def compare(path, open_peer, rounds):
    graph = nk.load(path)
    feeds = generate(graph, dict.fromkeys(graph.symbols, 1))
    ours, theirs = Contender(open_nnkit, path, feeds), Contender(open_peer, path, feeds)
    race([ours, theirs], rounds)
    low, median, high = ratios(ours, theirs)
    times = (
        f"{seconds * 1e3:.3f}" for seconds in (ours.seconds, theirs.seconds, ours.seconds - theirs.seconds)
    )
    error = models.relative_error(ours.result, theirs.result)
    print_row(
        path.stem, np.dtype(ours.result.dtype), *times, f"{median:.2f} ({low:.2f}–{high:.2f})", f"{error:.0e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--keras", nargs="*", help="frozen Keras applications, in place of .tflite files")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(cpu_name())
    peer = "LiteRT" if args.keras is None else "TensorFlow"
    print_header(
        "model", "result", "nnkit ms", f"{peer} ms", "more ms", "ratio (quartiles)", "relative error"
    )
    if args.keras is None:
        tiny = models.find("mlperf-tiny/ad01_int8.tflite")
        if not args.files and not tiny:
            parser.error("name some .tflite files, or set NNKIT_MODELS to the folder that holds mlperf-tiny/")
        for path in args.files or sorted(tiny.parent.glob("*.tflite")):
            compare(path, open_litert, args.rounds)
        return
    from tests.support import keras_models

    with tempfile.TemporaryDirectory() as folder:
        for name in args.keras or KERAS_SIZES:
            path = Path(folder, f"{name}.pb")
            keras_models.freeze(keras_models.application(name, KERAS_SIZES.get(name, 224)), path)
            compare(path, open_tensorflow, args.rounds)


if __name__ == "__main__":
    main()
