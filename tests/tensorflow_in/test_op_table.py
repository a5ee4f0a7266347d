import runpy
from pathlib import Path


def test_the_page_lists_every_op():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "edge_table.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run `python docs/edge_table.py`"
