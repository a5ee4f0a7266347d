import runpy
from pathlib import Path


def test_the_table_in_the_docs_is_up_to_date():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "onnx_table.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run `python docs/onnx_table.py`"
