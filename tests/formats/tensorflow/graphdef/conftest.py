import pytest

import nnkit as nk


@pytest.fixture
def load(tmp_path):
    def load_text(*nodes, **options):
        (tmp_path / "graph.pbtxt").write_text("".join(nodes))
        return nk.load(tmp_path / "graph.pbtxt", **options)

    return load_text
