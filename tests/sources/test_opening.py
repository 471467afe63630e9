"""A format is one class and one line in a table, and its index keeps the released name."""

import os
import sys
import types

import numpy as np
import pyarrow as pa
import pytest

import samerun as sr
from samerun._sources.files.format import Index
from samerun._sources.files.records import RecordFormat
from samerun._sources.formats import FORMATS, FormatEntry

from reading import rows


class Pairs(RecordFormat):
    """After a magic number, each two bytes are a row."""

    name = "pairs"

    @classmethod
    def recognises(cls, head):
        return head.startswith(b"\0\0\0\2")

    def index(self, file):
        starts = np.arange(4, file.content.size, 2)
        file.add_records(starts, starts + 2)
        return Index(pa.schema([pa.field("sum", pa.int64(), False)]), file.record_blocks)

    def parse(self, records, schema):
        return {"sum": [sum(record) for record in records]}


def test_a_new_format_needs_one_class_and_one_line(tmp_path, monkeypatch):
    module = types.SimpleNamespace(Pairs=Pairs, __spec__=None)
    monkeypatch.setitem(sys.modules, "samerun._sources.formats.pairs", module)
    monkeypatch.setitem(FORMATS, "pairs", FormatEntry("pairs:Pairs", ""))
    (tmp_path / "a").write_bytes(b"\0\0\0\2" + bytes([0, 1, 3, 4]))
    assert rows(sr.read(tmp_path)) == [{"sum": 1}, {"sum": 7}]
    with pytest.raises(ValueError, match="encoding= does not apply to pairs files"):
        sr.read(tmp_path, format="pairs", encoding="utf-8")


@pytest.mark.parametrize("name", FORMATS)
def test_no_format_recognises_an_empty_file(name):
    assert not FORMATS[name].load().recognises(b"")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.jsonl", "6df0c3fbbe08070d0e70d814213980b95d9ec3c8.index"),
        ("a.csv", "caa95c52719171a8b6a182d93b3c069038e726cc.index"),
        ("a.txt", "73108ef7ac2a5e6f1eef4e2ed9f150bf835c855f.index"),
    ],
)
def test_a_shared_index_keeps_its_released_name(tmp_path, name, expected):
    (tmp_path / name).write_text('{"a": 1}\n' if name == "a.jsonl" else "a\n1\n")
    os.utime(tmp_path / name, (1, 1))
    sr.read(tmp_path / name, index=tmp_path / "indexes")
    assert os.listdir(tmp_path / "indexes") == [expected]
