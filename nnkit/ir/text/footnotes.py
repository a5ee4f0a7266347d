"""Keeping the text form readable: very long names and lists of numbers go to footnotes below the graph.

A footnote is a line such as `where "conv/Relu…1" = "the whole name"`. Its key also stands for the start
of a longer name, as in `"conv/Relu…1/abs"`, since lowering names new nodes after old ones.
"""

from __future__ import annotations

import json
import re

LONGEST_NAME = 96
_MARK = "…"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_LONG_PART = re.compile(rf"{_STRING}|(?<=@Quantization\()\([^()]*\), \([^()]*\)|(?<= = const )\[[^\]\"]*\]")
_FOOTNOTE = re.compile(rf'^[^\S\n]*where ("[^"\\\n]*{_MARK}\d+") = (.*\S)[^\S\n]*$', re.MULTILINE)
_USE = re.compile(rf'("[^"\\{_MARK}]*{_MARK}\d+)(.*)')
_LONGEST_KEY = _LONGEST_SUFFIX = 40


def short_name(name: str) -> str:
    """For showing only: the start and the end of a very long name."""
    return name if len(name) <= LONGEST_NAME else f"{name[:40]}{_MARK}{name[-24:]}"


def with_footnotes(text: str) -> str:
    parts = [part for part in dict.fromkeys(_LONG_PART.findall(text)) if len(part) > LONGEST_NAME + 2]
    if not parts or _MARK in text:  # a name of the model's own could pass for a key
        return text
    stems: dict[str, str] = {}
    for part in sorted(parts, key=len):
        cuts = range(len(part) - _LONGEST_SUFFIX, len(part))
        starts = (part[:cut] + '"' for cut in cuts if part[cut] == "/")
        stems[part] = next((start for start in starts if stems.get(start) == start), part)
    order = dict.fromkeys(stems[part] for part in parts)
    keys = {stem: f'"{_hint(stem)}{_MARK}{number}' for number, stem in enumerate(order, 1)}
    short = {
        part: keys[stem] + (part[len(stem) - 1 :] if part[0] == '"' else '"') for part, stem in stems.items()
    }
    body = _LONG_PART.sub(lambda match: short.get(match[0], match[0]), text)
    return "\n".join([body, "", *(f'where {key}" = {stem}' for stem, key in keys.items())])


def without_footnotes(text: str) -> str:
    """The text with every footnote put in its places. Lines keep their numbers."""
    footnotes = dict(_FOOTNOTE.findall(text))

    def whole(match: re.Match[str]) -> str:
        use = _USE.fullmatch(match[0])
        if not use or (meaning := footnotes.get(use[1] + '"')) is None:
            return match[0]
        return meaning if use[2] == '"' else meaning[:-1] + use[2]

    return re.sub(_STRING, whole, _FOOTNOTE.sub("", text)) if footnotes else text


def _hint(part: str) -> str:
    """TensorFlow joins the names of fused nodes with `;`, and the first is the one that gives the result."""
    if part[0] != '"':
        return "values" if part[0] == "[" else "scales"
    steps = re.sub(r"[^\w./:-]", "_", json.loads(part).partition(";")[0]).split("/")
    while len(steps) > 1 and len("/".join(steps)) > _LONGEST_KEY:
        steps.pop(0)
    return "/".join(steps)[-_LONGEST_KEY:]
