"""Keras applications with generated weights, frozen with a symbolic batch. This needs TensorFlow."""

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2


def application(name, size):
    """The model gives logits. Its batch norms are set from random images, so that signals survive."""
    tf.keras.utils.set_random_seed(0)
    create = getattr(tf.keras.applications, name)
    head = {} if name.startswith("NASNet") else {"classifier_activation": None}
    model = create(weights=None, input_shape=(size, size, 3), **head)
    for layer in model.layers:
        if isinstance(layer, tf.keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(images(4, size, seed=1), training=True)
    return model


def images(batch, size, seed=0):
    return np.random.default_rng(seed).standard_normal((batch, size, size, 3), np.float32)


def freeze(model, path):
    """Writes the GraphDef, and returns the function that it holds."""
    function = tf.function(lambda x: model(x, training=False))
    concrete = function.get_concrete_function(tf.TensorSpec(model.input_shape))
    frozen = convert_variables_to_constants_v2(concrete, lower_control_flow=False)
    tf.io.write_graph(frozen.graph.as_graph_def(), str(path.parent), path.name, as_text=False)
    return frozen
