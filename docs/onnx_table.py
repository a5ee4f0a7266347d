"""Writes the table of supported ops into onnx.md. Run it after adding an op."""

import re
from collections import defaultdict
from pathlib import Path

import nnkit.formats.onnx  # noqa: F401 - registers the ops
from nnkit.ir import OPS

PAGE = Path(__file__).with_name("onnx.md")
DOMAINS = ("onnx", "com.microsoft")


def table():
    names = defaultdict(list)
    for name, op in sorted(OPS.items()):
        domain, _, kind = name.rpartition(".")
        if domain in DOMAINS and op.lower:
            names[op.family, domain].append(kind)
    families = sorted({family for family, _ in names})
    rows = [[family, *(", ".join(names[family, domain]) for domain in DOMAINS)] for family in families]
    head = [["family", "default domain", "`com.microsoft`"], ["---"] * 3]
    return "".join(f"| {' | '.join(row)} |\n" for row in head + rows)


def page():
    return re.sub(r"(?s)(<!-- Made by .*?-->\n).*(<!-- End)", rf"\1\n{table()}\n\2", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
