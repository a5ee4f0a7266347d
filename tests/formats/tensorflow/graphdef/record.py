"""Run as a module, this stores the graphs of the cases and what TensorFlow gives for them."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.formats.tensorflow.graphdef import recordings
from tests.formats.tensorflow.graphdef.cases import CASES


def specs(arrays):
    """With a symbolic first axis."""
    return [tf.TensorSpec([None, *a.shape[1:]][: a.ndim], a.dtype) for a in arrays]


def as_function(case):
    """The graph, its ends, and what runs it."""
    concrete = tf.function(case.build, autograph=False).get_concrete_function(*specs(case.arrays))
    if case.form != "function":
        concrete = convert_variables_to_constants_v2(concrete, lower_control_flow=case.form == "frozen")
    run = case.expect or concrete
    return concrete.graph, concrete.inputs, concrete.outputs, lambda: run(*map(tf.constant, case.arrays))


def in_session(case):
    tf.compat.v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in specs(case.arrays)]
        outputs = tf.nest.flatten(case.build(*inputs))
    tf.compat.v1.enable_control_flow_v2()
    feeds = dict(zip(inputs, case.arrays, strict=True))
    return graph, inputs, outputs, lambda: tf.compat.v1.Session(graph=graph).run(outputs, feeds)


def recorded(case):
    graph, inputs, outputs, run = (in_session if case.form == "session" else as_function)(case)
    try:
        results = [np.asarray(result) for result in tf.nest.flatten(run())]
    except tf.errors.OpError:
        results = None
    assert (results is None) == bool(case.error), f"TensorFlow disagrees about {case}"
    return recordings.Recording(
        case.op,
        graph.as_graph_def().SerializeToString(deterministic=True),
        {tensor.name: array for tensor, array in zip(inputs, case.arrays, strict=True)},
        [tensor.name for tensor in outputs],
        results or [],
        case.error,
    )


if __name__ == "__main__":
    recordings.write(list(map(recorded, CASES)), tf.__version__)
