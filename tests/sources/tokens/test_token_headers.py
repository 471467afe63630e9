"""Token files that say what they hold, and token files that change."""

import json
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import samerun as sr

TOKENS = np.random.default_rng(0).integers(50_000, size=600)


def llm_c(path, tokens=TOKENS, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + np.asarray(tokens, dtype).tobytes())
    return path


def flat(data):
    return [token for window in data for token in window.tolist()]


def loader(data):
    return sr.Loader(data, global_batch_size=4, shuffle=True)


@pytest.mark.parametrize(
    ("magic", "version", "dtype"),
    [(20240520, 1, "uint16"), (20240801, 7, "uint32"), (20240520, 2, "int32"), (20250101, 1, "u2")],
)
def test_llm_c_shards_give_their_tokens_alone(tmp_path, magic, version, dtype):
    for name, tokens in ("a.bin", TOKENS[:400]), ("b.bin", []), ("c.bin", TOKENS[400:]):
        llm_c(tmp_path / name, tokens, magic, version, dtype)
    data = sr.tokens(tmp_path, length=10, dtype=dtype)
    given = sr.tokens(tmp_path, length=10, dtype=dtype, header_bytes=1024)
    assert flat(data) == flat(given) == TOKENS.tolist()
    assert loader(data).state_dict() == loader(given).state_dict()


def test_workers_skip_the_header_too(tmp_path):
    data = sr.tokens(llm_c(tmp_path / "a.bin"), length=10)
    [batch] = sr.Loader(data, global_batch_size=60, workers=1)
    assert batch.ravel().tolist() == TOKENS.tolist()


def test_tokens_that_begin_like_the_magic_number_are_tokens(tmp_path):
    content = struct.pack("<3i", 20240520, 1, 5) + TOKENS.astype("<u2").tobytes()
    (tmp_path / "a.bin").write_bytes(content)
    assert flat(sr.tokens(tmp_path, length=1)) == np.frombuffer(content, "<u2").tolist()


def test_header_bytes_skips_any_header(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"own" + TOKENS.astype("<u2").tobytes())
    assert flat(sr.tokens(tmp_path, length=6, header_bytes=3)) == TOKENS.tolist()


def test_a_state_from_when_the_header_was_tokens_resumes_as_the_error_says(tmp_path):
    path = llm_c(tmp_path / "a.bin")
    released = loader(sr.tokens(path, length=8, header_bytes=0))
    assert released.state_dict()["fingerprint"] == "93abba4ff2043fc5e37bf77467b659f7"
    list(released.steps(until=3))
    for on_change in "raise", "extend":
        with pytest.raises(sr.ResumeError, match=r"header of .*a\.bin.*header_bytes=0"):
            loader(sr.tokens(path, length=8).map(np.copy)).load_state_dict(
                released.state_dict(), on_change=on_change
            )
    resumed = loader(sr.tokens(path, length=8, header_bytes=0))
    resumed.load_state_dict(released.state_dict())
    step = next(resumed.steps())
    assert step.batch.tolist() == np.fromfile(path, "<u2").reshape(-1, 8)[step.ids].tolist()


@pytest.mark.parametrize("then", [sr.Dataset.cache, lambda data: data.pack(length=16)])
def test_the_error_says_so_after_cache_or_pack_too(tmp_path, then):
    path = llm_c(tmp_path / "a.bin")
    old, new = (loader(then(sr.tokens(path, length=8, header_bytes=n))) for n in (0, None))
    with pytest.raises(sr.ResumeError, match="header_bytes=0"):
        new.load_state_dict(old.state_dict())


def test_a_header_counts_for_the_fingerprint_where_the_length_is_the_same(tmp_path):
    path = llm_c(tmp_path / "a.bin", np.arange(5000))
    old, new = (loader(sr.tokens(path, length=1200, header_bytes=n)) for n in (0, None))
    assert old.state_dict()["length"] == new.state_dict()["length"]
    with pytest.raises(sr.ResumeError, match=r"fingerprint.*header_bytes=0"):
        new.load_state_dict(old.state_dict())


def test_shards_with_headers_can_be_added(tmp_path):
    llm_c(tmp_path / "a.bin")
    first = loader(sr.tokens(tmp_path, length=10))
    seen = [i for step in first.steps(until=2) for i in step.ids.tolist()]
    llm_c(tmp_path / "b.bin")
    second = loader(sr.tokens(tmp_path, length=10))
    second.load_state_dict(first.state_dict(), on_change="extend")
    seen += [i for step in second.steps(until=30) for i in step.ids.tolist()]
    assert sorted(seen) == list(range(120))


def litgpt(folder):
    header = b"LITPKDS" + struct.pack("<QBQ", 1, 4, len(TOKENS))
    (folder / "a.bin").write_bytes(header + TOKENS.astype("<i4").tobytes())


def megatron(folder):
    TOKENS.astype("<i4").tofile(folder / "a.bin")
    index = struct.pack("<QBQQiqqq", 1, 4, 1, 2, len(TOKENS), 0, 0, 1)
    (folder / "a.idx").write_bytes(b"MMIDIDX\0\0" + index)


def datatrove(folder):
    TOKENS.astype("<u4").tofile(folder / "a.ds")
    np.array([len(TOKENS)], "<u8").tofile(folder / "a.ds.index")
    (folder / "a.ds.metadata").write_text("Qwen/Qwen2|4\n600\n600 T")


def numpy_as_bin(folder):
    with open(folder / "a.bin", "wb") as file:
        np.save(file, TOKENS.astype("<i4"))


def llama(folder):
    llm_c(folder / "a.bin", TOKENS, 20240801, 7, "<u4")


@pytest.mark.parametrize("write", [litgpt, megatron, datatrove, numpy_as_bin, llama])
def test_a_dtype_that_the_files_contradict_is_refused(tmp_path, write):
    write(tmp_path)
    assert flat(sr.tokens(tmp_path, length=5, dtype="int32")) == TOKENS.tolist()
    with pytest.raises(ValueError, match=r"a\.(bin|ds) holds u?int32.*not uint16.*dtype"):
        sr.tokens(tmp_path, length=5)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_nanogpts_vocabulary_is_checked_without_unpickling(tmp_path, protocol):
    def note(size):
        meta = {"itos": Trap(), "vocab_size": size}
        (tmp_path / "meta.pkl").write_bytes(pickle.dumps(meta, protocol))

    TOKENS.astype("<u2").tofile(tmp_path / "a.bin")
    note(50_000)
    assert flat(sr.tokens(tmp_path, length=5)) == TOKENS.tolist()
    with pytest.warns(UserWarning, match=r"past the vocabulary of 50,000 in meta\.pkl"):
        sr.tokens(tmp_path, length=5, dtype="uint32")
    note(128_256)
    with pytest.warns(UserWarning, match=r"meta\.pkl .* vocabulary of 128,256"):
        sr.tokens(tmp_path, length=5)


@pytest.mark.parametrize(("stored", "asked"), [("<u2", "uint32"), ("<u4", "int64")])
def test_tokens_that_seem_narrower_than_the_dtype_give_a_warning(tmp_path, stored, asked):
    path, rng = tmp_path / "a.bin", np.random.default_rng(0)
    rng.integers(50_257, size=2000).astype(stored).tofile(path)
    with pytest.warns(UserWarning, match="half as wide"):
        sr.tokens(path, length=5, dtype=asked)
    for vocabulary in 256, 262_144, 2**32:
        rng.integers(vocabulary, size=2000).astype(asked).tofile(path)
        assert len(sr.tokens(path, length=5, dtype=asked)) == 400


def test_tokens_that_seem_wider_than_the_dtype_give_a_warning(tmp_path):
    (TOKENS * 3).astype("<u4").tofile(path := tmp_path / "a.bin")
    with pytest.warns(UserWarning, match=r"a\.bin may not hold uint16.*twice as wide"):
        sr.tokens(path, length=5)
    assert len(sr.tokens(path, length=5, header_bytes=0)) == 240
    (tmp_path / "meta.json").write_text(json.dumps({"dtype": "uint32"}))
    with pytest.warns(UserWarning, match=r"meta\.json beside it says uint32"):
        sr.tokens(path, length=5)
    assert len(sr.tokens(tmp_path, length=5, dtype="uint32")) == 120


@pytest.mark.parametrize(
    ("name", "header_bytes", "error", "message"),
    [
        ("cut.bin", None, ValueError, r"cut\.bin is cut off.*counts 600 tokens.*header_bytes=1024"),
        ("cut.bin", 5000, ValueError, r"fewer than header_bytes=5000"),
        ("cut.bin", -1, ValueError, r"header_bytes=-1 is too small"),
        ("cut.bin", True, TypeError, r"header_bytes=True is not an integer"),
        ("a.npy", 64, ValueError, r"header of 128 bytes, not 64"),
    ],
)
def test_a_header_that_does_not_fit_is_named(tmp_path, name, header_bytes, error, message):
    os.truncate(llm_c(tmp_path / "cut.bin"), 2000)
    np.save(tmp_path / "a.npy", TOKENS.astype("<u2"))
    with pytest.raises(error, match=message):
        sr.tokens(tmp_path / name, length=1, header_bytes=header_bytes)


def test_a_folder_of_several_splits_gives_a_warning(tmp_path):
    for name in "fineweb_train_000001.bin", "fineweb_val_000000.bin":
        llm_c(tmp_path / name)
    with pytest.warns(UserWarning, match=r"splits train, val.*glob"):
        assert len(sr.tokens(tmp_path, length=600)) == 2
    assert len(sr.tokens([tmp_path / "*train*", tmp_path / "*_val_*"], length=600)) == 2


def test_brackets_may_be_part_of_a_folders_name(tmp_path):
    (tmp_path / "set [1]").mkdir()
    llm_c(tmp_path / "set [1]" / "a.bin")
    assert flat(sr.tokens(tmp_path / "set [1]" / "*.bin", length=6)) == TOKENS.tolist()


@pytest.mark.parametrize(
    ("files", "wrap", "workers"),
    [
        (1, lambda data: data, 0),
        (3, lambda data: data, 0),
        (1, lambda data: data.select(range(1, 2000)), 0),
        (1, lambda data: sr.Mix({"a": data, "b": data}, weights={"a": 1, "b": 1}), 0),
        (1, lambda data: data.map(np.copy), 0),
        (1, lambda data: data, 1),
    ],
    ids=["one file", "several", "select", "Mix", "map", "workers"],
)
def test_a_file_rewritten_in_mid_epoch_gives_none_of_its_new_tokens(tmp_path, files, wrap, workers):
    for number in range(files):
        np.zeros(2_000_000, "u2").tofile(tmp_path / f"{number}.bin")
    data = wrap(sr.tokens(tmp_path, length=1000))
    batches = iter(sr.Loader(data, global_batch_size=8, shuffle=True, workers=workers))
    seen = [next(batches)]
    with open(tmp_path / "0.bin", "r+b") as file:
        file.write(np.ones(2_000_000, "u2"))
    with pytest.raises((OSError, sr.SampleError), match=r"0\.bin has changed") as caught:
        seen.extend(batches)
    assert isinstance(caught.value.__cause__ or caught.value, OSError)
    assert workers or not np.any(seen)  # A worker may be amid a batch as the writing starts.


@pytest.mark.parametrize("change", [lambda path: path.chmod(0o400), Path.unlink])
def test_a_change_that_leaves_the_mapped_tokens_alone_is_no_error(tmp_path, change):
    np.arange(64, dtype="u2").tofile(path := tmp_path / "a.bin")
    batches = iter(sr.Loader(sr.tokens(path, length=4), global_batch_size=2))
    first = next(batches)
    change(path)
    assert np.ravel([first, *batches]).tolist() == list(range(64))


def test_a_safetensors_header_is_not_read_as_tokens(tmp_path):
    save_file({"ids": np.arange(8, dtype="u2")}, path := tmp_path / "a.bin")
    header = path.stat().st_size - 16
    with pytest.raises(ValueError, match=f"safetensors.*header_bytes={header}"):
        sr.tokens(path, length=8)
    assert sr.tokens(path, length=8, header_bytes=header)[0].tolist() == list(range(8))
