"""Writes docs/rules.md from the registered rules. Run as `python docs/rules_table.py`."""

from pathlib import Path

from nnkit.passes.presets import PRESETS, select

PAGE = Path(__file__).with_name("rules.md")
HEAD = """# Rewrite rules

<!-- Made by docs/rules_table.py. -->

Every built-in rule, by family. `passes=` and `skip=` take the names of rules, families and presets; see
[rewriting](rewriting.md). "Starts at" lists the ops whose nodes a rule is shown, and so the nodes for which
`why_not` has its reason.
"""


def page():
    rules = select(list(PRESETS))
    parts = [HEAD]
    for family in dict.fromkeys(family for families in PRESETS.values() for family in families):
        presets = ", ".join(f"`{name}`" for name, families in PRESETS.items() if family in families)
        rows = [["rule", "starts at", "what it does"], ["---"] * 3]
        rows += [
            [f"`{rule.name}`", ", ".join(rule.ops) or "any op", rule.description]
            for rule in rules
            if rule.family == family
        ]
        parts += [f"## {family}\n", f"Presets: {presets}.\n", "".join(f"| {' | '.join(r)} |\n" for r in rows)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
