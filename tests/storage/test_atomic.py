import pytest

from samerun._storage.atomic import replacing


def test_the_old_content_stays_until_the_block_ends(tmp_path):
    (path := tmp_path / "a").write_text("old")
    with replacing(path) as draft:
        draft.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), list(tmp_path.iterdir())) == ("new", [path])


def test_an_error_leaves_the_old_content_and_no_draft(tmp_path):
    def write():
        with replacing(path) as draft:
            draft.write_text("half")
            raise KeyboardInterrupt

    (path := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
