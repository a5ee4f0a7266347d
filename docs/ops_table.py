"""Writes docs/ops.md from the registered core ops. Run it after adding or changing one."""

import inspect
from pathlib import Path

import nnkit.ops  # noqa: F401 - registers the ops
from nnkit.ir import OPS
from nnkit.ir.text.printer import attribute_text

PAGE = Path(__file__).with_name("ops.md")
HEAD = """# Core ops

<!-- Made by docs/ops_table.py. -->

Every model lowers to these. Their names and attributes are public: rules, pins and saved files use them.
Inputs come before the `;` and attributes after it. An op marked † is a composite, with one decomposition.

- Inputs of one op have one dtype; nothing is promoted. Elementwise ops broadcast as NumPy's do.
- Shapes, pads, starts and counts may hold symbolic dims.
- `channels_first` data is [batch, channels, *space] and `channels_last` is [batch, *space, channels].
  `strides`, `dilations`, `window` and `pads` have one entry per spatial axis; a pad is (before, after).
- `activation` is None, `relu`, `relu6`, `sigmoid`, `tanh`, `silu`, `gelu` or `gelu_tanh`.
"""


def call(op):
    inputs, attrs = [], []
    for name, parameter in inspect.signature(op.infer).parameters.items():
        optional = parameter.default is not parameter.empty
        if parameter.kind is parameter.KEYWORD_ONLY:
            attrs.append(f"{name}={attribute_text(parameter.default)}" if optional else name)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            inputs.append("*" * (parameter.kind is parameter.VAR_POSITIONAL) + name + "?" * optional)
    return f"{op.name}({', '.join(inputs)}{'; ' * bool(attrs)}{', '.join(attrs)})"


def page():
    ops = sorted((op for op in OPS.values() if op.core), key=lambda op: (op.family, op.name))
    parts = [HEAD]
    for family in dict.fromkeys(op.family for op in ops):
        rows = (
            f"| `{call(op)}`{' †' * bool(op.decompose)} | {' '.join(op.doc.split())} |\n"
            for op in ops
            if op.family == family
        )
        parts.append(f"## {family}\n\n| op | result |\n| --- | --- |\n{''.join(rows)}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
