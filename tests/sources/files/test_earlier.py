"""A grown source describes what it was, exactly as the smaller data set described itself."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import samerun as sr
from samerun._dataset.dataset import recipe_of
from samerun._sources.files import format as file_format


def source_of(data):
    [source] = recipe_of(data).node.sources()
    return source


def facts(source):
    return source.length, source.fingerprint, source.boundaries().tolist(), source.column_types()


def recognised(new, old):
    """Return the facts of those of `new`'s outlines that have `old`'s length and fingerprint."""
    length, fingerprint, *_ = old
    return [facts(each) for each in new.earlier(length, length) if each.fingerprint == fingerprint]


def write(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"x": values})
    match path.suffix:
        case ".parquet":
            pq.write_table(table, path, row_group_size=2)
        case ".arrow":
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
        case ".jsonl":
            path.write_text("".join(json.dumps({"x": value}) + "\n" for value in values))
        case ".json":
            path.write_text(json.dumps(table.to_pylist()))
        case ".csv":
            path.write_text("x,y\n" + "".join(f"{value},a\n" for value in values))
        case ".txt":
            path.write_text("".join(f"{value}\n" for value in values))
        case ".npy":
            np.save(path, np.array(values, np.int64))
        case ".npz":
            np.savez(path, x=np.array(values, np.int64))
        case ".bin":
            np.repeat(np.array(values, np.uint16), 4).tofile(path)
        case ".tar":
            with tarfile.open(path, "w") as archive:
                for value in values:
                    member = tarfile.TarInfo(f"{value}.txt")
                    member.size = 1
                    archive.addfile(member, io.BytesIO(b"a"))


def opened(folder, suffix=""):
    return source_of(sr.tokens(folder, length=4) if suffix == "bin" else sr.read(folder))


SUFFIXES = ["parquet", "arrow", "jsonl", "json", "csv", "txt", "npy", "npz", "bin", "tar"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_earlier_list_of_files_is_recognised(tmp_path, suffix):
    # The common folder rises twice, and an empty file comes at the end and then in the middle.
    files = {"a/a/0": [1, 2, 3], "a/a/1": [4, 5], "a/b/2": [], "a/b/3": [6, 7], "b/4": [8, 9, 10]}
    history, versions = [], set()
    for name, values in files.items():
        write(path := tmp_path / f"{name}.{suffix}", values)
        if not values:
            path.write_bytes(b"")
        new = opened(tmp_path, suffix)
        assert [recognised(new, old) for old in history] == [[old] for old in history]
        history.append(facts(new))
        versions.add(repr(new.version()))
    lengths = [each.length for each in new.earlier(-5, 10**20)]
    assert lengths == sorted(lengths)
    assert {3, 5, 7} <= set(lengths) <= set(range(1, 11))
    assert new.fingerprint not in [each.fingerprint for each in new.earlier(0, 10)]
    assert len(versions) == len(files)
    assert repr(opened(tmp_path, suffix).version()) == repr(new.version())


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize("later", [[1.5, 2.0], [1, None]])
def test_a_widened_column_shows_its_old_type(tmp_path, suffix, later):
    write(tmp_path / f"0.{suffix}", [1, 2])
    old = facts(opened(tmp_path))
    write(tmp_path / f"1.{suffix}", later)
    new = opened(tmp_path)
    assert recognised(new, old) == [old]
    assert new.column_types() != old[-1] == {"x": "int64"}


def test_a_partition_that_turns_to_text_shows_its_old_type(tmp_path):
    write(tmp_path / "part=1/0.parquet", [1, 2])
    old = facts(opened(tmp_path))
    write(tmp_path / "part=b/0.parquet", [3])
    new = opened(tmp_path)
    assert recognised(new, old) == [old]
    assert (old[-1]["part"], new.column_types()["part"]) == ("int64", "text")


@pytest.mark.parametrize(
    ("name", "pieces"),
    [
        ("a.txt", [b"a", b"\nb\r\n", b"\n", b"c\n" * 20_000, b"d"]),
        ("a.jsonl", [b'{"x":1}\n{"x":2}', b'\n{"x":3}\n', b"\n", b'{"x":0.5}\n' * 5000, b"{}\n"]),
        ("a.csv", [b"x,y\n1,a\n2,b", b'\r\n3,"c\nd"\r\n', b"\n", b"0.5,e\n" * 9000, b",f\n"]),
        ("a.bin", [bytes(range(10)), b"\1\2", bytes(range(250)) * 200, b"\3\4" * 9]),
    ],
)
def test_a_file_that_was_appended_to_is_recognised(tmp_path, monkeypatch, name, pieces):
    monkeypatch.setattr(file_format, "BLOCK_BYTES", 4096)
    suffix, history = name[2:], []
    write(tmp_path / f"0.{suffix}", [1, 2])
    for piece in [b"", *pieces]:
        with open(tmp_path / name, "ab") as file:
            file.write(piece)
        history.append(facts(opened(tmp_path, suffix)))
    write(tmp_path / f"b.{suffix}", [1, 2])
    new = opened(tmp_path, suffix)
    assert [recognised(new, old) for old in history] == [[old] for old in history]


@pytest.mark.parametrize("now", ["a\nbc\nd\n", "x\nb\nd\n", "d\na\nb\n"])
def test_a_file_whose_old_rows_changed_is_not_recognised(tmp_path, now):
    (tmp_path / "a.txt").write_text("a\nb")
    old = facts(opened(tmp_path))
    (tmp_path / "a.txt").write_text(now)
    assert recognised(opened(tmp_path), old) == []


def test_images_are_recognised_unless_their_labels_move(tmp_path):
    def add(name):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (2, 2), (len(name), 0, 0)).save(tmp_path / name)
        return opened(tmp_path)

    history = [facts(add(name)) for name in ("b/0.png", "c/0.png", "c/1.png")]
    new = add("d/0.png")
    assert [recognised(new, old) for old in history] == [[old] for old in history]
    renumbered = add("a/0.png")
    assert [recognised(renumbered, old) for old in history] == [[], [], []]
    assert repr(renumbered.version()) != repr(new.version())


@pytest.mark.parametrize("make", [range, np.arange, lambda n: [0] * n])
def test_a_wrapped_object_is_recognised_by_its_name(make):
    old = facts(source_of(sr.Dataset(make(300), fingerprint="v1")))
    assert recognised(source_of(sr.Dataset(make(999), fingerprint="v1")), old) == [old]
    assert recognised(source_of(sr.Dataset(make(999), fingerprint="v2")), old) == []


def test_outlines_of_a_huge_object_come_lazily():
    assert next(source_of(sr.Dataset(range(10**15))).earlier(-1, 10**30)).length == 1


def test_the_version_covers_options_and_file_times(tmp_path):
    write(path := tmp_path / "a.jsonl", [1, None])
    options = [{}, {"fill": {"x": 0}}, {"fill": {"x": 1}}, {"columns": ["x"]}]
    versions = [repr(source_of(sr.read(path, **each)).version()) for each in options]
    write(path, [1, None])
    versions.append(repr(opened(path).version()))
    assert len(set(versions)) == 5


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_filtered_side_of_a_growing_file_is_extended_exactly(tmp_path, suffix):
    def loader(count):
        write(tmp_path / f"a.{suffix}", list(range(count)))
        data = sr.read(tmp_path).filter(lambda row: row["x"] % 3)
        side = data.split({"train": 0.8, "test": 0.2}, key="x")["train"]
        return sr.Loader(side, global_batch_size=4, shuffle=True), [row["x"] for row in side]

    old, _ = loader(100)
    seen = [x for step in old.steps(5) for x in step.batch["x"]]
    new, everything = loader(150)
    new.load_state_dict(old.state_dict(), on_change="extend")
    seen += [x for step in new.steps() for x in step.batch["x"]]
    assert sorted(seen) == everything
