"""`origin`. Each sample's value says which file and row it was written to: 100 * file + row."""

import gzip
import io
import json
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import samerun as sr

from servers import Web, isolate

ROWS = [3, 0, 7, 1]  # in each file


def values(number):
    return [100 * number + row for row in range(ROWS[number])]


def lines(numbers):
    return "\n".join(json.dumps({"n": n}) + "\n" for n in numbers).encode()  # with blank lines


def table(numbers):
    return pa.table({"n": pa.array(numbers, pa.int64())})


def write_arrow(path, numbers):
    with pa.ipc.new_file(path, table(numbers).schema) as file:
        file.write_table(table(numbers), max_chunksize=2)


def write_tar(path, numbers):
    with tarfile.open(path, "w") as archive:
        for n in numbers:
            for suffix in ("cls", "txt"):
                member = tarfile.TarInfo(f"{n}.{suffix}")
                member.size = len(str(n))
                archive.addfile(member, io.BytesIO(str(n).encode()))


WRITERS = {
    "jsonl": lambda path, ns: path.write_bytes(lines(ns)),
    "jsonl.gz": lambda path, ns: path.write_bytes(gzip.compress(lines(ns))),
    "json": lambda path, ns: path.write_text(json.dumps([{"n": n} for n in ns], indent=1)),
    "csv": lambda path, ns: path.write_text("n,m\n" + "".join(f'{n},"a\nb"\n' for n in ns)),
    "txt": lambda path, ns: path.write_text("".join(f"{n}\n" for n in ns)),
    "parquet": lambda path, ns: pq.write_table(table(ns), path, row_group_size=2),
    "arrow": write_arrow,
    "npy": lambda path, ns: np.save(path, np.array(ns, np.int64)),
    "npz": lambda path, ns: np.savez_compressed(path, n=np.array(ns, np.int64)),
    "tar": write_tar,
}


def write(folder, suffix="jsonl"):
    """Return the data, and a function from a value to the place where it was written."""
    for number in range(len(ROWS)):
        WRITERS[suffix](folder / f"{number}.{suffix}", values(number))
    return sr.read(folder), lambda n: (f"{folder}/{int(n) // 100}.{suffix}", int(n) % 100)


def all_origins(data):
    return [data.origin(i) for i in range(len(data))]


@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_names_the_file_and_the_row(tmp_path, suffix):
    data, place = write(tmp_path, suffix)
    key = {"txt": "text", "tar": "txt"}.get(suffix, "n")
    assert len(data) == sum(ROWS)
    assert all_origins(data) == [place(each if suffix == "npy" else each[key]) for each in data]


def test_tfrecords(tmp_path):
    for number in (0, 2):
        samples = sr.Dataset([{"n": n} for n in values(number)])
        samples.save(tmp_path / str(number), format="tfrecord", workers=0)
    first, second = (str(path) for path in sorted(tmp_path.glob("*/*.tfrecord*")))
    expected = [(first, row) for row in range(3)] + [(second, row) for row in range(7)]
    assert all_origins(sr.read([first, second])) == expected


def test_an_image_is_row_0_of_its_own_file(tmp_path):
    paths = [tmp_path / "train" / name for name in ("cat/1.png", "cat/2.png", "dog/0.png")]
    for path in [*paths, tmp_path / "test/cat/1.png"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1)).save(path)
    expected = [(str(path), 0) for path in paths]
    assert all_origins(sr.read(tmp_path, split="train")) == expected
    assert all_origins(sr.read(tmp_path / "train", format="bytes")) == expected
    (tmp_path / "train/metadata.csv").write_text(
        "file_name,n\ndog/0.png,2\ncat/1.png,0\ncat/2.png,1\n"
    )
    joined = sr.read(tmp_path / "train")
    assert all_origins(joined) == [expected[sample["n"]] for sample in joined]
    pq.write_table(pa.table({"i": [paths[0].read_bytes()] * 2}), file := tmp_path / "a.parquet")
    assert sr.read(file, image_columns=["i"]).origin(1) == (str(file), 1)


def test_a_token_files_rows_are_its_windows(tmp_path):
    for number in range(len(ROWS)):
        np.append(np.repeat(values(number), 4), 9).astype("u2").tofile(tmp_path / f"{number}.bin")
    data = sr.tokens(tmp_path, length=4)
    assert all_origins(data) == [(f"{tmp_path}/{w[0] // 100}.bin", w[0] % 100) for w in data]


def test_a_url_has_no_credentials(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    with Web() as web:
        web.files = {"/a.jsonl": lines(values(0))}
        data = sr.read(web.url.replace("://", "://me:secret@") + "/a.jsonl?signature=secret")
        assert data.origin(2) == (f"{web.url}/a.jsonl", 2)


def test_it_follows_a_chain_of_operations(tmp_path):
    data, place = write(tmp_path)
    odd = data.filter(lambda sample: sample["n"] % 2, workers=0)
    parts = data.map(dict).split({"a": 0.5, "b": 0.5}, seed=3)
    joined = sr.concat([odd, parts["b"].map_batches(dict), data.select([9, 9, 0]), parts["a"]])
    chain = sr.Dataset(joined, fingerprint="v1").cache(workers=0).select(range(17, 0, -1))
    assert all_origins(chain) == [place(sample["n"]) for sample in chain]
    step = sr.Loader(chain, global_batch_size=5, shuffle=True).step(11)
    assert [chain.origin(i) for i in step.ids] == list(map(place, step.batch["n"]))
    with pytest.raises(ValueError, match="copy of a cached data set"):
        pickle.loads(pickle.dumps(data.cache(workers=0))).origin(0)


def test_data_in_memory_has_a_row_and_no_file(tmp_path):
    data, place = write(tmp_path)
    joined = sr.concat([sr.Dataset(np.arange(50, 60)).select([4]), ["a", "b"], data.select([3])])
    assert all_origins(joined) == [(None, 4), (None, 0), (None, 1), place(200)]
    assert sr.Stream(lambda: iter("abc")).cache(workers=0).origin(2) == (None, 2)


def test_an_id_is_any_integer_that_indexes_the_data(tmp_path):
    import torch

    data, place = write(tmp_path)
    for index in (4, -7, np.uint8(4), np.int64(4), torch.tensor(4)):
        origin = data.origin(index)
        assert (origin.file, origin.row) == place(201)
        assert (type(origin.file), type(origin.row)) == (str, int)
    for index in (11, -12, 2**70):
        with pytest.raises(IndexError, match="in a data set of 11"):
            data.origin(index)
    for index in (1.0, "1", [1], np.array([1, 2]), torch.tensor([1, 2]), None):
        with pytest.raises(TypeError, match="one integer id"):
            data.origin(index)


@pytest.mark.parametrize("split_documents", [True, False])
def test_a_segment_of_a_packed_row_leads_to_its_document(tmp_path, split_documents):
    data, place = write(tmp_path)
    kept = data.select(range(10, 0, -1))
    documents = kept.map(lambda sample: [sample["n"]] * (sample["n"] * 5 % 11))  # 0 to 10 tokens
    packed = documents.pack(length=8, split_documents=split_documents, workers=0)
    packed = packed.select(range(len(packed))[::-1]).cache(workers=0)
    counts = []
    for index, row in enumerate(packed):
        for token, segment in zip(row["tokens"], row["segments"], strict=True):
            if segment:
                assert packed.origin(index, segment=segment) == place(token)
        counts.append(count := row["segments"].max())
        file, number = place(row["tokens"][0])
        if count == 1:
            assert packed.origin(index) == (file, number)
        else:
            with pytest.raises(ValueError, match=f"row {number} of {file};.*from 1 to {count}"):
                packed.origin(index)
        for segment in (0, count + 1):
            with pytest.raises(IndexError, match=f"segment= from 1 to {count}"):
                packed.origin(index, segment=segment)
    assert min(counts) == 1 < max(counts)
    with pytest.raises(ValueError, match="packed already"):
        packed.pack(length=100, column="tokens", workers=0).origin(0, segment=1)


def test_the_ids_of_a_mix_are_those_of_its_sources(tmp_path):
    data, place = write(tmp_path)
    sources = {"a": data, "b": data.select([10, 4])}
    mix = sr.Mix(sources, weights={"a": 1, "b": 1})
    step = sr.Loader(mix, global_batch_size=8, shuffle=True).step(5)
    found = [sources[name].origin(i) for i, name in zip(step.ids, step.sources, strict=True)]
    assert found == list(map(place, step.batch["n"]))
