"""GraphDefs as text."""

import numpy as np


def attribute(value):
    """Text that starts with a field's name stands as it is."""
    if isinstance(value, list):
        return f"list {{ i: {value} }}"
    if isinstance(value, str):
        return value if ":" in value or "{" in value else f's: "{value}"'
    return {bool: "b", int: "i", float: "f"}[type(value)] + f": {value}"


def node(name, op, *inputs, **attrs):
    parts = [f'input: "{read}"' for read in inputs]
    parts += [f'attr {{ key: "{key}" value {{ {attribute(value)} }} }}' for key, value in attrs.items()]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(parts)} }}\n'


def dims(shape):
    return "unknown_rank: true" if shape is None else " ".join(f"dim {{ size: {size} }}" for size in shape)


def placeholder(name, shape=(-1, 3), dtype="FLOAT"):
    return node(name, "Placeholder", dtype=f"type: DT_{dtype}", shape=f"shape {{ {dims(shape)} }}")


def const(name, values, shape=None):
    values = np.asarray(values)
    dtype, field = ("FLOAT", "float_val") if values.dtype.kind == "f" else ("INT32", "int_val")
    elements = f"{field}: {values.ravel().tolist()}"
    tensor = f"dtype: DT_{dtype} tensor_shape {{ {dims(shape or values.shape)} }} {elements}"
    return node(name, "Const", value=f"tensor {{ {tensor} }}")


def function(name, arguments, nodes, results):
    """Arguments and results are floats."""
    signature = [f'input_arg {{ name: "{argument}" type: DT_FLOAT }}' for argument in arguments]
    signature += [f'output_arg {{ name: "r{i}" }}' for i in range(len(results))]
    returns = "".join(f'ret {{ key: "r{i}" value: "{result}" }}' for i, result in enumerate(results))
    body = "".join(text.replace("node", "node_def", 1) for text in nodes)
    return f'function {{ signature {{ name: "{name}" {" ".join(signature)} }} {body} {returns} }}'


def boolean(name, truth):
    return node(name, "Const", value=f"tensor {{ dtype: DT_BOOL bool_val: {str(truth).lower()} }}")
