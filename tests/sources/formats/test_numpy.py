import gzip
import io
import pickle
import warnings
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import samerun as sr
from samerun._sources.files.format import ReadRequest
from samerun._sources.files.options import Options
from samerun._sources.formats.numpy import npy
from samerun._sources.formats.numpy.npy import Npy
from samerun._sources.formats.numpy.npz import Npz
from samerun._storage.cache.store import Cache
from samerun._storage.file import File, ReadError

from reading import fuzz, plain, rows, sample_files, whole_batch

both_archives = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def encoded(array, version=None):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        np.lib.format.write_array(buffer, np.asanyarray(array), version)
    return buffer.getvalue()


def archived(save, **columns):
    save(buffer := io.BytesIO(), **columns)
    return buffer.getvalue()


def with_header(text, values=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + values


def header(descr, shape):
    return f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}"


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype.newbyteorder("="), expected.shape)
    assert found.flags.c_contiguous
    assert found.flags.writeable
    assert repr(found.tolist()) == repr(expected.astype(found.dtype).tolist())


def has_cached_blocks():
    return any(not entry.is_index for entry in Cache.from_environment().usage())


@sample_files("numpy")
def test_sample_files_match_numpy(path, expected):
    if expected["rows"] is None:
        with pytest.raises(ValueError, match=r"'003' has 7, '010' has 21.*columns="):
            sr.read(path)
        with np.load(path) as archive:
            assert_same(whole_batch(sr.read(path, columns=["010"]))["010"], archive["010"])
        return
    data = sr.read(path)
    assert len(data) == expected["rows"]
    if path.suffix == ".npy":
        assert_same(whole_batch(data), np.load(path))
        return
    batch = whole_batch(data)
    assert list(batch) == list(data[0]) == expected["columns"]
    with np.load(path) as archive:
        for name in archive:
            assert_same(batch[name], archive[name])


SCALARS = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes()
DTYPES = SCALARS | arrays.array_dtypes(SCALARS, max_size=3, allow_subarrays=True)
SHAPES = st.tuples(st.integers(1, 5), st.lists(st.integers(0, 3), max_size=2))


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    arrays.arrays(DTYPES, SHAPES.map(lambda shape: (shape[0], *shape[1]))),
    st.sampled_from("CF"),
    st.sampled_from([None, (2, 0), (3, 0)]),
)
def test_any_array_comes_back_in_any_order(tmp_path_factory, array, order, version):
    array, folder = np.asarray(array, order=order), tmp_path_factory.mktemp("array")
    is_latin = str(array.dtype).isascii()
    (folder / "a.npy").write_bytes(encoded(array, version if is_latin else (3, 0)))
    ids = [len(array) - 1, 0, 0, len(array) // 2]
    assert_same(whole_batch(sr.read(folder).select(ids)), array[ids])


def test_samples_are_arrays_or_scalars_of_their_own(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3, dtype=">i2"))
    np.save(tmp_path / "b.npy", np.ones((3, 2), "f4"))
    assert (type(sample := sr.read(tmp_path / "a.npy")[2]), sample) == (np.int16, 2)
    data = sr.read(tmp_path / "b.npy")
    data[0][:] = 5
    assert_same(data[0], np.ones(2, "f4"))
    assert_same(whole_batch(data.map(lambda row: row * 2)), np.full((3, 2), 2, "f4"))


def test_several_files_are_one_array(tmp_path):
    whole = np.arange(600, dtype="i4").reshape(100, 2, 3)
    np.save(tmp_path / "0.npy", whole[:30])
    np.save(tmp_path / "1.npy", np.asfortranarray(whole[30:31]))
    np.save(tmp_path / "2.npy", whole[:0])
    np.save(tmp_path / "3.npy", np.asfortranarray(whole[31:70].astype(">i4")))
    assert_same(whole_batch(sr.read(tmp_path)), whole[:70])
    assert not has_cached_blocks()
    (tmp_path / "4.npy.gz").write_bytes(gzip.compress(encoded(whole[70:])))
    data = pickle.loads(pickle.dumps(sr.read(tmp_path)))
    for step in sr.Loader(data, global_batch_size=16, shuffle=True).steps():
        assert_same(step.batch, whole[step.ids])
    for other in (whole[:, 0], whole.astype("f4")):
        np.save(tmp_path / "5.npy", other)
        with pytest.raises(
            ValueError, match=r"5\.npy has rows of .*0\.npy has rows of int32\[2, 3"
        ):
            sr.read(tmp_path)


def test_text_takes_the_widest_files_width(tmp_path):
    for name, words in (("a", ["é", "b"]), ("b", ["longer"])):
        np.save(tmp_path / f"{name}.npy", words)
        np.savez(tmp_path / f"{name}.npz", word=words)
    assert_same(whole_batch(sr.read(tmp_path, format="npy")), np.array(["é", "b", "longer"]))
    assert whole_batch(sr.read(tmp_path, format="npz")) == {"word": ["é", "b", "longer"]}
    (tmp_path / "a.npy").write_bytes(with_header(header("<U1", (2,)), b"a\0\0\0" + b"\xff" * 4))
    data = sr.read(tmp_path / "a.npy")
    assert data[0] == "a"
    with pytest.raises(sr.SampleError, match=r"row 1 .*a\.npy: its text"):
        data[1]


def test_columns_pick_the_fields_of_a_structured_array(tmp_path):
    np.save(tmp_path / "a.npy", np.array([(1, 2.5, "x")], [("a", "i1"), ("b", ">f8"), ("c", "U1")]))
    expected = np.array([(2.5, 1)], [("b", "f8"), ("a", "i1")])
    assert_same(whole_batch(sr.read(tmp_path, columns=["b", "a"])), expected)
    with pytest.raises(ValueError, match=r"columns= names 'd'.*Choose from 'a', 'b', 'c'"):
        sr.read(tmp_path, columns=["d"])
    np.save(tmp_path / "a.npy", [1])
    with pytest.raises(ValueError, match="leave columns= out"):
        sr.read(tmp_path, columns=["d"])


def test_headers_of_python_2_and_files_without_an_extension(tmp_path):
    (tmp_path / "a").write_bytes(with_header(header("|u1", "(2L, 1L)"), b"\1\2"))
    (tmp_path / "b").write_bytes(archived(np.savez, x=[3]))
    assert (rows(sr.read(tmp_path / "a")), rows(sr.read(tmp_path / "b"))) == (
        [[1], [2]],
        [{"x": 3}],
    )


class Trap:
    def __reduce__(self):
        return pytest.fail, ("The array was unpickled.",)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (encoded(np.array([Trap()])), "pickled Python objects"),
        (encoded(np.array([(1, Trap())], "i4,O")), "pickled Python objects"),
        (encoded(np.float32(1)), "a single value"),
        (encoded(np.arange(9))[:-1], "cut off: its header claims 200 bytes"),
        (encoded(np.arange(9))[:40], "damaged or cut-off header"),
        (with_header(header("<f8", (10**15,))), "cut off: its header claims"),
        (with_header(header("<f8", (10**15, 0))), "more than the limit"),
        (with_header(header("<f8", (-1,))), "not a shape"),
        (with_header(header("<q9", (1,))), "damaged or cut-off header"),
        (with_header("[" * 60_000), "damaged or cut-off header"),
        (b"\x93NUMPY\x04\x00" + bytes(9), "version 4.0"),
        (b"1,2,3\n4,5,6\n", "does not start like a NumPy array"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrays_without_rows_are_refused_by_name(tmp_path, content, complaint):
    (tmp_path / "a.npy").write_bytes(content)
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bad.npy", content)
        archive.writestr("good.npy", encoded([7]))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(ValueError, match=f"{name} .*{complaint}"):
            sr.read(tmp_path / name)
    assert rows(sr.read(tmp_path / "a.npz", columns=["good"])) == [{"good": 7}]


def test_what_follows_an_array_is_not_dropped_in_silence(tmp_path):
    (tmp_path / "a.npy").write_bytes(encoded([1]) * 2)
    with pytest.raises(ValueError, match=r"a\.npy holds several arrays"):
        sr.read(tmp_path)
    (tmp_path / "a.npy").write_bytes(encoded([1]) + bytes(8))
    with pytest.warns(UserWarning, match=r"a\.npy has bytes after the rows"):
        assert rows(sr.read(tmp_path)) == [1]


@both_archives
def test_an_archives_arrays_are_columns(tmp_path, save):
    x, y = np.arange(300, dtype="f4").reshape(50, 2, 3), np.arange(50, dtype="u1")
    for part, mine in enumerate([slice(20), slice(20, 50)]):
        (tmp_path / f"part={part}").mkdir()
        columns = [("x", np.asfortranarray(x[mine]) if part else x[mine]), ("y", y[mine])]
        save(tmp_path / f"part={part}/a.npz", **dict(columns[:: -1 if part else 1]))
    data = sr.read(tmp_path)
    for each in (data, data.map(dict)):
        for step in sr.Loader(each, global_batch_size=8, shuffle=True).steps():
            assert list(step.batch) == ["x", "y", "part"]
            assert_same(step.batch["x"], x[step.ids])
            assert_same(step.batch["y"], y[step.ids])
            assert_same(step.batch["part"], (step.ids >= 20).astype("i8"))
    assert has_cached_blocks() == (save is np.savez_compressed)
    assert plain(sr.read(tmp_path, columns=["y"])[49]) == {"y": 49}
    save(tmp_path / "part=1/b.npz", y=y)
    with pytest.raises(ValueError, match=r"b\.npz lacks the array 'x'.*columns="):
        sr.read(tmp_path)


def test_unequal_arrays_are_refused_with_their_lengths(tmp_path):
    np.savez(path := tmp_path / "a.npz", x_train=[1, 2], x_test=[3], y_train=[4, 5])
    complaint = r"'x_train' has 2, 'x_test' has 1, .*columns=, such as \['x_train', 'y_train'\]"
    with pytest.raises(ValueError, match=complaint):
        sr.read(path)
    assert rows(sr.read(path, columns=["x_test"])) == [{"x_test": 3}]
    for columns in (["z"], ["x_test", "z"]):
        with pytest.raises(ValueError, match=r"columns= names.*Choose from 'x_train', 'x_test'"):
            sr.read(path, columns=columns)


@both_archives
def test_a_changed_byte_fails_that_arrays_rows(tmp_path, save):
    noise = np.random.default_rng(0).integers(256, size=20_000, dtype="u1")
    content = bytearray(archived(save, x=noise, y=np.zeros(20_000, "u1")))
    content[19_000] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    data = sr.read(tmp_path)
    with pytest.raises(sr.SampleError, match=r"row 3 .*a\.npz: its array 'x'"):
        data[3]
    assert sr.read(tmp_path, columns=["y"])[3] == {"y": 0}


def test_archives_that_numpy_would_not_write_are_refused(tmp_path):
    path = tmp_path / "a.npz"
    for name, method, size, complaint in [
        ("x.npy", zipfile.ZIP_DEFLATED, 1 << 40, "more than the limit.*check_limits"),
        ("x.npy", zipfile.ZIP_BZIP2, None, "compressed in a way"),
        ("x.txt", zipfile.ZIP_STORED, None, "without NumPy arrays"),
    ]:
        with zipfile.ZipFile(path, "w", method) as archive:
            archive.writestr(name, encoded([1]))
            archive.filelist[0].file_size = size or archive.filelist[0].file_size
        with pytest.raises(ValueError, match=rf"a\.npz .*{complaint}"):
            sr.read(path)
    path.write_bytes(archived(np.savez, x=[1])[:-30])
    with pytest.raises(ValueError, match=r"a\.npz is damaged, cut off"):
        sr.read(path)


class Remote(File):
    is_local, fails = False, False

    def read(self, start, stop):
        if self.fails:
            raise ReadError("The server is away.")
        self.fetched += stop - start
        return self.data[start:stop]


TABLE = np.arange(1000, dtype="i4").reshape(100, 10)


@pytest.mark.parametrize(
    ("format", "content", "blocks"),
    [
        (Npy, encoded(TABLE), 10),
        (Npy, encoded(np.asfortranarray(TABLE)), 1),
        (Npz, archived(np.savez, x=TABLE), 10),
        (Npz, archived(np.savez_compressed, x=TABLE), 1),
    ],
    ids=["npy", "fortran", "stored", "deflated"],
)
def test_remote_arrays_are_fetched_by_block(monkeypatch, format, content, blocks):
    monkeypatch.setattr(npy, "BLOCK_BYTES", 400)
    file = Remote("s3://bucket/a", len(content), "1")
    file.data, file.fetched = content, 0
    source = format.open(ReadRequest([file], Options(), Cache.from_environment()))
    assert len(source.boundaries()) == len(source.cache_plan().boundaries) == blocks + 1
    file.fails, file.fetched, ids = True, 0, np.array([99, 12, 17])
    with pytest.raises(ReadError):
        source.batch(ids)
    file.fails = False
    batch = source.batch(ids)
    assert_same(batch["x"] if format is Npz else batch, TABLE[ids])
    assert blocks == 1 or file.fetched == 800
    assert source.cache_plan().fetch(0) >= 400


RECORDS = np.array([(1, "ab", [2, 3])] * 9, [("a", ">i2"), ("b", "U2"), ("c", "f4", 2)])


@pytest.mark.filterwarnings("ignore:.*has bytes after")
@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("a.npy", encoded(RECORDS)),
        ("a.npz", archived(np.savez, x=TABLE[:9], y=RECORDS)),
        ("b.npz", archived(np.savez_compressed, x=TABLE[:9], y=RECORDS)),
    ],
    ids=["npy", "stored", "deflated"],
)
def test_damaged_copies_give_rows_or_an_error_that_names_the_file(tmp_path, name, original):
    assert "refused" in fuzz(original, tmp_path / name, count=40)
