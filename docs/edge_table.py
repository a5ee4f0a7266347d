"""Writes the table of supported ops into edge.md. Run it after adding an op."""

import re
from collections import defaultdict
from pathlib import Path

import nnkit.formats.tensorflow.graphdef
import nnkit.formats.tensorflow.lite  # noqa: F401 - registers the ops
from nnkit.formats.dialects import LOWERINGS
from nnkit.formats.tensorflow.lite.dispatch import INTEGER_KERNELS

PAGE = Path(__file__).with_name("edge.md")


def table():
    names = defaultdict(list)
    for name, lowering in sorted(LOWERINGS.items()):
        dialect, _, kind = name.partition(".")
        if dialect in ("tf", "tflite") and not kind.islower():  # which would be a reader's own
            takes_codes = dialect == "tflite" and (name in INTEGER_KERNELS or lowering.keeps_codes)
            names[lowering.family, dialect].append(f"**{kind}**" if takes_codes else kind)
    families = sorted({family for family, _ in names})
    rows = [
        [family, ", ".join(names[family, "tflite"]), ", ".join(names[family, "tf"])] for family in families
    ]
    head = [["family", "TensorFlow Lite", "GraphDef"], ["---"] * 3]
    return "".join(f"| {' | '.join(row)} |\n" for row in head + rows)


def page():
    return re.sub(r"(?s)(<!-- Made by .*?-->\n).*(<!-- End)", rf"\1\n{table()}\n\2", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
