import os

import pytest

collect_ignore = ["gallery"]  # Only the ranks of an audit import these.


@pytest.fixture
def without_torch(tmp_path, monkeypatch):
    """Ranks start as if torch were not installed, which is also ten times as quick."""
    folder = tmp_path / "hidden"
    folder.mkdir()
    (folder / "torch.py").write_text("raise ModuleNotFoundError('no torch', name='torch')")
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
