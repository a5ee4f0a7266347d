import runpy
from pathlib import Path


def test_the_table_of_rules_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "rules_table.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run `python docs/rules_table.py`"
