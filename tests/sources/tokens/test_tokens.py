import os
import pickle
import shutil

import numpy as np
import psutil
import pytest

import samerun as sr


def write(path, values, dtype="uint16"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array(values, dtype).tofile(path)
    return path


def windows(data):
    return [sample.tolist() for sample in data]


def fingerprint(data):
    return sr.Loader(data, global_batch_size=1).state_dict()["fingerprint"]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", np.int64, ">u2"])
def test_windows_are_consecutive_and_keep_their_type(tmp_path, dtype):
    data = sr.tokens(write(tmp_path / "a.bin", range(11), dtype), length=3, dtype=dtype)
    [batch] = sr.Loader(data, global_batch_size=3)
    assert windows(data) == batch.tolist() == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    assert data[0].dtype == batch.dtype == np.dtype(dtype)
    assert batch.flags.writeable


def test_windows_never_cross_files(tmp_path):
    for name, values in {"a": range(5), "b": [], "c": [9], "d": range(10, 13)}.items():
        write(tmp_path / name, values)
    assert windows(sr.tokens(tmp_path, length=2)) == [[0, 1], [2, 3], [10, 11]]


def test_every_way_to_name_the_files_gives_the_same_data(tmp_path, monkeypatch):
    files = [write(tmp_path / "set" / name, [i]) for i, name in enumerate(["a.bin", "b/c.bin"])]
    write(tmp_path / "set" / ".hidden", [9])
    write(tmp_path / "set" / "_SUCCESS", [9])
    monkeypatch.chdir(tmp_path)
    spellings = [tmp_path / "set", "set", "set/**/*.bin", files, files[::-1], iter(files)]
    found = [sr.tokens(paths, length=1) for paths in spellings]
    monkeypatch.chdir("set")
    assert [windows(data) for data in found] == [[[0], [1]]] * len(spellings)
    assert len(set(map(fingerprint, found))) == 1


def test_uneven_files_give_every_rank_the_same_steps(tmp_path):
    for name, values in {"a": range(1), "b": range(1, 51), "c": range(51, 58)}.items():
        write(tmp_path / name, values)
    data = sr.tokens(tmp_path, length=1)
    ranks = [
        list(sr.Loader(data, global_batch_size=6, shuffle=True, world=sr.World(rank, 3)))
        for rank in range(3)
    ]
    assert [len(batches) for batches in ranks] == [10, 10, 10]
    assert sorted(row.item() for rank in ranks for batch in rank for row in batch) == [*range(58)]


def test_many_files_need_few_descriptors(tmp_path):
    for number in range(400):
        write(tmp_path / f"{number:03}.bin", range(4 * number, 4 * number + 4))
    before = psutil.Process().num_fds()
    loader = sr.Loader(sr.tokens(tmp_path, length=2), global_batch_size=800, shuffle=True)
    step = loader.step(0)
    assert step.batch.tolist() == [[2 * i, 2 * i + 1] for i in step.ids]
    assert psutil.Process().num_fds() - before <= 128


def test_the_header_of_an_npy_file_is_not_read_as_tokens(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(6, dtype=np.uint16).reshape(2, 3))
    np.save(tmp_path / "b.npy", np.zeros(0, np.uint16))
    assert windows(sr.tokens(tmp_path, length=2)) == [[0, 1], [2, 3], [4, 5]]


def test_a_pickle_holds_the_names_of_the_files_and_not_their_tokens(tmp_path):
    data = sr.tokens(write(tmp_path / "a.bin", range(50_000)), length=2)
    assert data[7].tolist() == [14, 15]
    assert len(pickle.dumps(data)) < 2000
    assert pickle.loads(pickle.dumps(data))[7].tolist() == [14, 15]


def test_a_fingerprint_survives_a_copy_and_sees_other_changes(tmp_path):
    original = write(tmp_path / "here" / "a.bin", range(40_000)).parent
    expected = fingerprint(sr.tokens(original, length=4))
    assert (
        fingerprint(sr.tokens(shutil.copytree(original, tmp_path / "copy"), length=4)) == expected
    )
    others = [
        sr.tokens(write(tmp_path / "renamed" / "b.bin", range(40_000)), length=4),
        sr.tokens(write(tmp_path / "longer" / "a.bin", range(40_001)), length=4),
        sr.tokens(write(tmp_path / "start" / "a.bin", [1, *range(1, 40_000)]), length=4),
        sr.tokens(write(tmp_path / "end" / "a.bin", [*range(39_999), 0]), length=4),
        sr.tokens(original, length=4, dtype="int16"),
        sr.tokens(original, length=5),
    ]
    assert len({expected, *map(fingerprint, others)}) == 1 + len(others)


def test_a_file_that_changed_size_is_refused(tmp_path):
    data = sr.tokens(write(tmp_path / "a.bin", range(8)), length=2)
    write(tmp_path / "a.bin", range(4))
    with pytest.raises(OSError, match=r"a.bin had 16 bytes .* has 8 now.*samerun.tokens again"):
        data[3]


@pytest.mark.parametrize("in_place", [True, False])
def test_a_file_replaced_by_one_of_equal_size_is_refused(tmp_path, in_place):
    path = write(tmp_path / "a.bin", range(8))
    data = sr.tokens(path, length=2)
    os.replace(write(path if in_place else tmp_path / "new", range(1, 9)), path)
    with pytest.raises(OSError, match=r"a.bin has changed.*samerun.tokens again"):
        data[0]


def test_workers_refuse_a_file_replaced_after_the_parent_mapped_it(tmp_path):
    values = np.zeros(200_000)
    path = write(tmp_path / "a.bin", values)
    os.utime(path, (0, 0))
    data = sr.tokens(path, length=1)
    assert data[5000].tolist() == [0]
    values[5000] = 1  # between the bytes that a fingerprint samples
    os.replace(write(tmp_path / "new", values), path)
    with pytest.raises(sr.SampleError, match=r"a.bin has changed"):
        sr.Loader(data, global_batch_size=1, workers=1).step(5000)


@pytest.mark.parametrize("other", ["meta.json", "b.npz", "a.idx", "README", "sub/b.u32"])
@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_a_folder_or_glob_of_mixed_suffixes_is_refused(tmp_path, other, pattern):
    write(tmp_path / "a.bin", range(4))
    write(tmp_path / other, range(4))
    with pytest.raises(ValueError, match=r"several suffixes.*glob that matches only") as caught:
        sr.tokens(tmp_path / pattern, length=1, dtype="uint8")
    assert "a.bin" in str(caught.value)
    assert other in str(caught.value)


def test_numbered_shards_and_listed_files_may_differ_in_suffix(tmp_path):
    files = [write(tmp_path / name, [i]) for i, name in enumerate(["a.00", "a.01", "b.bin"])]
    assert windows(sr.tokens(tmp_path / "a.*", length=1)) == [[0], [1]]
    assert windows(sr.tokens(files, length=1)) == [[0], [1], [2]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("name", ["a.npz", "a.NPZ", "a.bin.gz", "a.parquet", "a.pt", "zip.bin"])
def test_a_file_of_another_format_is_refused(tmp_path, name, dtype):
    (tmp_path / name).write_bytes(b"PK\x03\x04" if name == "zip.bin" else b"abcd")
    with pytest.raises(ValueError, match=rf"{name} .*not flat tokens.*numpy.save"):
        sr.tokens(tmp_path, length=1, dtype=dtype)


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_text_is_read_as_bytes_and_never_as_wider_tokens(tmp_path, name):
    (tmp_path / name).write_text("1234")
    assert windows(sr.tokens(tmp_path, length=4, dtype="uint8")) == [list(b"1234")]
    with pytest.raises(ValueError, match=rf"{name} .*text.*dtype='uint8'"):
        sr.tokens(tmp_path, length=1)


@pytest.mark.parametrize(
    ("paths", "options", "error", "message"),
    [
        ("a.bin", {"length": 0}, ValueError, r"length=0 .*1 or more"),
        ("a.bin", {"length": 2.0}, TypeError, r"length=2.0 .*whole number"),
        ("a.bin", {"length": 6}, ValueError, r"length=6.*a.bin, has 5 tokens.*smaller length"),
        ("a.bin", {"dtype": "float32"}, ValueError, r"dtype='float32'.*such as 'uint16'"),
        ("a.bin", {"dtype": "unit16"}, ValueError, r"dtype='unit16'.*such as 'uint16'"),
        ("a.bin", {"dtype": None}, ValueError, r"dtype=None.*such as 'uint16'"),
        ("a.bin", {"dtype": "uint32"}, ValueError, r"a.bin has 10 bytes.*dtype it was written"),
        ("b.bin", {}, FileNotFoundError, r"No file matches 'b.bin'.*working directory"),
        ("*.txt", {}, FileNotFoundError, r"No file matches '\*.txt'"),
        ("empty", {}, FileNotFoundError, r"'empty'.*a folder with files in it"),
        ("", {}, ValueError, r"empty string. Pass a file"),
        ([], {}, ValueError, r"list of paths is empty. Pass a file"),
        (b"a.bin", {}, TypeError, r"b'a.bin' is bytes.*os.fsdecode"),
        ([b"a.bin"], {}, TypeError, r"b'a.bin' is bytes.*os.fsdecode"),
        (7, {}, TypeError, r"7 is not a path. Pass a file"),
        (["a.bin", "*.bin"], {}, ValueError, r"a.bin is listed twice.*concat"),
        ("wide.npy", {}, ValueError, r"wide.npy holds int64.*Pass its dtype"),
        ("cut.npy", {"dtype": "int64"}, ValueError, r"cut.npy is a damaged.*Write it again"),
        ("garbled.npy", {"dtype": "int64"}, ValueError, r"garbled.npy has a damaged"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, paths, options, error, message):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.bin", range(5))
    (tmp_path / "empty").mkdir()
    np.save("wide.npy", np.arange(4, dtype=np.int64))
    whole = (tmp_path / "wide.npy").read_bytes()
    (tmp_path / "cut.npy").write_bytes(whole[:-8])
    (tmp_path / "garbled.npy").write_bytes(whole.replace(b"}", b"("))
    with pytest.raises(error, match=message):
        sr.tokens(paths, **{"length": 1, **options})


def test_a_folder_hides_every_underscore_and_a_glob_none(tmp_path):
    for token, name in enumerate(["_day=1.bin", "a.bin"]):
        write(tmp_path / name, [token])
    assert windows(sr.tokens(tmp_path, length=1)) == [[1]]
    assert windows(sr.tokens(tmp_path / "*.bin", length=1)) == [[0], [1]]


def test_a_delta_log_and_a_dangling_companion_do_not_stop_a_folder_of_tokens(tmp_path):
    np.arange(8, dtype="uint16").tofile(tmp_path / "a.ds")
    (tmp_path / "_delta_log").mkdir()
    (tmp_path / "a.ds.index").symlink_to("gone")
    assert len(sr.tokens(tmp_path, length=4, dtype="uint16")) == 2
