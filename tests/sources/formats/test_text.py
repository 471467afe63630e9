import codecs
import gzip
import io
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import samerun as sr
from samerun._sources.files import encodings
from samerun._sources.files.options import Options
from samerun._sources.formats.text import find_lines
from samerun._sources.opening import open_files
from samerun._storage.content import Content
from samerun._storage.file import LocalFile
from samerun._storage.limits import LimitError, Limits

from reading import fuzz, rows, sample_files

LINES = ["Grüße, 5 €", "", "  ", "a\x0cb “c”", "last"]


def read(path, content, **options):
    path.write_bytes(content)
    return sr.read(path, **options)


def lines(data):
    return [row["text"] for row in rows(data)]


@sample_files("text")
def test_sample_files_match_python(path, expected):
    data = sr.read(path)
    assert (len(data), list(data[0])) == (expected["rows"], expected["columns"])
    assert lines(data) == path.read_text().splitlines()


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marks_and_line_ends_change_no_row(tmp_path, encoding, ending):
    text = "\ufeff" + ending.join(LINES)
    assert lines(read(tmp_path / "a.txt", text.encode(encoding))) == LINES
    packed = gzip.compress((text + ending).encode(encoding))
    assert lines(read(tmp_path / "b.txt.gz", packed, encoding="latin-1")) == LINES


def test_only_the_files_own_line_ends_cut(tmp_path):
    text = "a\rb\nc\u2028d\x85\r\ne\0\n"
    assert lines(read(tmp_path / "a.txt", text.encode())) == ["a\rb", "c\u2028d\x85", "e\0"]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from([b"a", b"\n", b"\r", b"\r\n"])).map(b"".join), st.integers(1, 6))
def test_lines_are_pythons_at_any_chunk_size(text, size):
    is_cr = text.count(b"\r") - text.count(b"\r\n") > text.count(b"\n")
    wanted = text.splitlines() if is_cr else io.BytesIO(text.replace(b"\r\n", b"\n")).readlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encodings, "_LOCAL_CHUNK_BYTES", size)
        parts = list(find_lines(Content(LocalFile("", 0, ""), memoryview(text)), 0))
    found = [text[a:b] for part in parts for a, b in zip(part.starts, part.stops, strict=True)]
    assert found == [line.removesuffix(b"\n") for line in wanted]


def test_other_text_is_cp1252_with_a_warning(tmp_path):
    content = b"plain\n" * 2000 + b"\x80 \x81\x8d\x8f\x90\x9d\ncaf\xe9"
    wanted = ["plain"] * 2000 + ["€ \x81\x8d\x8f\x90\x9d", "café"]
    with pytest.warns(UserWarning, match=r"a\.txt is not UTF-8, .*cp1252.*encoding="):
        assert lines(read(tmp_path / "a.txt", content)) == wanted
    data = sr.read(tmp_path / "a.txt", encoding="windows-1252")
    [batch] = sr.Loader(data, global_batch_size=len(data), workers=1)
    assert batch == {"text": wanted}
    assert lines(read(tmp_path / "b.txt", "日本\n".encode("sjis"), encoding="sjis")) == ["日本"]


@pytest.mark.parametrize("size", [1, 2, 3, 1000])
@pytest.mark.parametrize("damaged", [b"a\xffb\n", "é€".encode()[:-1], b"\xc3"])
def test_damaged_utf8_stays_utf8(tmp_path, monkeypatch, damaged, size):
    monkeypatch.setattr(encodings, "_LOCAL_CHUNK_BYTES", size)
    data = read(tmp_path / "a.txt", "é😀\n".encode() + damaged)
    assert (len(data), data[0]) == (2, {"text": "é😀"})
    with pytest.raises(sr.SampleError, match=r"row 1 .*a\.txt: .*UTF-8.*encoding="):
        data[1]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_without_a_mark_needs_its_encoding(tmp_path, encoding):
    with pytest.raises(ValueError, match=rf"a\.txt looks like .* encoding='{encoding}'"):
        read(tmp_path / "a.txt", "\n".join(LINES).encode(encoding))
    assert lines(sr.read(tmp_path / "a.txt", encoding=encoding)) == LINES


@pytest.mark.parametrize("content", [random.Random(0).randbytes(3000), bytes(50)], ids=["any", "0"])
def test_binary_content_is_refused(tmp_path, content):
    with pytest.raises(ValueError, match=r"a\.txt holds binary data"):
        read(tmp_path / "a.txt", content)


def test_text_is_recognised_and_a_mark_alone_has_no_rows(tmp_path):
    assert lines(read(tmp_path / "corpus", b"[one] two\nthree\n")) == ["[one] two", "three"]
    with pytest.raises(ValueError, match=r"no text rows in .*a\.txt"):
        read(tmp_path / "a.txt", codecs.BOM_UTF8)


@pytest.mark.filterwarnings("ignore:.*is not UTF-8")
def test_damaged_copies_give_rows_or_an_error(tmp_path):
    original = "\r\n".join(LINES * 3).encode()
    assert fuzz(original, tmp_path / "a.txt", count=50) == {"read", "refused"}


@pytest.mark.parametrize(("name", "line"), [("a.txt.gz", b"\n"), ("a.jsonl.gz", b"{}\n")])
def test_an_index_may_not_expand_past_the_limit(tmp_path, name, line):
    (tmp_path / name).write_bytes(gzip.compress(line * 20_000))
    with pytest.raises(LimitError, match="expands to more than"):
        open_files(tmp_path / name, None, Options(limits=Limits(expanded_bytes=100_000)))
