"""Reading from a real MinIO, which the tests start on loopback."""

import gzip
import io
import json
import pickle
import random
import tarfile
import threading
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import samerun as sr
from samerun._storage.file import ReadError
from samerun._storage.listing import list_files
from samerun._storage.remote import retries

from harness import run_python, wait_until
from reading import plain, reference_module, rows
from servers import KEY, SECRET, Proxy, everything_said

pytestmark = [pytest.mark.engines, pytest.mark.usefixtures("minio")]


@pytest.fixture(scope="module")
def relay(minio):
    with Proxy(minio.port) as server:
        yield server


@pytest.fixture
def proxy(relay, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", relay.url)
    relay.reset()
    return relay


@pytest.fixture
def new_cache(tmp_path, monkeypatch):
    """Return a function that moves to an empty cache, as on another host."""
    return lambda: monkeypatch.setenv("SAMERUN_CACHE_DIR", str(tmp_path / uuid.uuid4().hex))


def parquet(ids, *, group_rows=10, padding=8):
    noise = [random.Random(i).randbytes(padding) for i in ids]
    table = pa.table({"id": list(ids), "noise": noise})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=group_rows, write_statistics=["id"])
    return sink.getvalue()


@pytest.fixture
def shards(minio, bucket):
    """The URL of 4 files with the ids 0 to 199."""
    minio.upload(bucket, {f"d/{i}.parquet": parquet(range(50 * i, 50 * i + 50)) for i in range(4)})
    return f"s3://{bucket}/d"


def ids_of(batches):
    return [i for batch in batches for i in batch["id"].tolist()]


def names(paths):
    return [(file.name, file.size) for file in list_files(paths)[0]]


def png(number):
    Image.new("RGB", (3, 2), (number, 0, 0)).save(sink := io.BytesIO(), "png")
    return sink.getvalue()


def write_shard(kind, path, ids):
    table = pa.table({"id": ids, "word": [f"w{i}" for i in ids]})
    lines = "".join(f"{json.dumps(row)}\n" for row in table.to_pylist())
    match kind:
        case "parquet":
            pq.write_table(table, path, row_group_size=4)
        case "arrow" | "arrows":
            open_writer = pa.ipc.new_file if kind == "arrow" else pa.ipc.new_stream
            with open_writer(str(path), table.schema) as writer:
                writer.write_table(table, max_chunksize=4)
        case "jsonl" | "txt":
            path.write_text(lines)
        case "jsonl.gz":
            path.write_bytes(gzip.compress(lines.encode()))
        case "json":
            path.write_text(json.dumps(table.to_pylist()))
        case "csv" | "tsv":
            text = "id,word\n" + "".join(f"{i},w{i}\n" for i in ids)
            path.write_text(text if kind == "csv" else text.replace(",", "\t"))
        case "npy":
            np.save(path, np.outer(ids, [1, 2]))
        case "npz":
            np.savez(path, x=np.outer(ids, [1, 2]), y=ids)
        case "tar":
            with tarfile.open(path, "w") as archive:
                for i in ids:
                    for name, data in {f"{i}.png": png(i), f"{i}.cls": b"%d" % i}.items():
                        (member := tarfile.TarInfo(name)).size = len(data)
                        archive.addfile(member, io.BytesIO(data))
        case "png":
            (label := path.with_suffix("")).mkdir()
            for i in ids:
                (label / f"{i}.png").write_bytes(png(i))
        case "tfrecord":
            tf = reference_module("tensorflow")
            with tf.io.TFRecordWriter(str(path)) as writer:
                for i in ids:
                    example = tf.train.Example()
                    example.features.feature["id"].int64_list.value.append(i)
                    writer.write(example.SerializeToString())


KINDS = "parquet arrow arrows jsonl jsonl.gz json txt csv tsv npy npz tar png tfrecord"


@pytest.mark.parametrize("kind", KINDS.split())
def test_every_format_gives_the_batches_and_state_of_a_local_copy(minio, bucket, tmp_path, kind):
    (folder := tmp_path / "data").mkdir()
    for number in range(3):
        write_shard(kind, folder / f"{number}.{kind}", list(range(10 * number, 10 * number + 10)))
    local, remote = (
        sr.Loader(sr.read(place), global_batch_size=7, shuffle=True, seed=3)
        for place in (folder, minio.upload_folder(bucket, folder))
    )
    for _ in range(2):
        assert plain(next(remote.steps()).batch) == plain(next(local.steps()).batch)
    assert remote.state_dict() == local.state_dict()
    remote.load_state_dict(local.state_dict())
    rest = plain(list(remote))
    assert (len(rest), rest) == (3, plain(list(local)))


def test_folders_and_globs_find_what_they_find_on_a_disk(minio, bucket, tmp_path):
    keys = """train/a.csv train/b.csv train/b.txt train/deep/er/c.csv train/_SUCCESS train/_x.csv
    train/.a.csv.crc train/_temporary/0/d.csv train/_day=1/e.csv train/spark.csv/part-0
    train/spark.csv/_SUCCESS train2/a.csv train.csv odd/[a].csv odd/a.csv odd/é+%20?#.csv"""
    for key in keys.split():
        (path := tmp_path / "data" / key).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(key * (key != "train/b.txt"))
    url = minio.upload_folder(bucket, tmp_path / "data")
    minio.upload(bucket, dict.fromkeys(["data/train/void/", "data/train/deep_$folder$"], b""))
    patterns = """train train/ train.csv train/b.txt train/*.csv train/** train/**/*.csv **/a.csv
    train*/a.csv */?.csv train/[!a].* train/_*.csv train/_temporary train/*/ */deep/*/c.csv odd
    odd/[a].csv odd/é+%20?#.csv train/{a,b}.csv {train,train2}"""
    for pattern in patterns.split():
        assert names(f"{url}/{pattern}") == names(f"{tmp_path}/data/{pattern}"), pattern
    assert names(f"s3://{bucket}") == [(f"data/{name}", size) for name, size in names(url)]
    for pattern in "tra", "train/*.json", "train/void", "train/{a,z}.csv":
        with pytest.raises(FileNotFoundError, match=f"No file matches '{url}/tra"):
            sr.read(f"{url}/{pattern}")


def test_listings_go_past_1000_keys_and_are_never_stale(minio, bucket, proxy):
    minio.upload(bucket, {f"d/{i:04}.txt": b"x" for i in range(1100)})
    expected = [(f"{i:04}.txt", 1) for i in range(1100)]
    assert names(f"s3://{bucket}/d") == names(f"s3://{bucket}/d/*.txt") == expected
    proxy.reset()
    assert names(f"s3://{bucket}/d/{{0020..1079}}.txt") == expected[20:1080]
    assert len(proxy.requests) == 2
    minio.upload(bucket, {"d/1100.txt": b"new"})
    minio.client.delete_object(Bucket=bucket, Key="d/0000.txt")
    assert names(f"s3://{bucket}/d") == [*expected[1:], ("1100.txt", 3)]


def test_a_restart_in_mid_epoch_changes_nothing(minio, shards, monkeypatch):
    # Without read-ahead, the rest of the epoch is certain to need the server.
    monkeypatch.setattr("samerun._loader.reading.prefetch.Prefetcher.of", lambda *_: None)
    batches = iter(sr.Loader(sr.read(shards), global_batch_size=10))
    head, before = [next(batches) for _ in range(5)], random.getstate()
    minio.stop()
    restart = threading.Timer(retries.FIRST_CONTACT_S + 1, minio.start)
    restart.start()
    try:
        assert ids_of([*head, *batches]) == list(range(200))
    finally:
        restart.join()
    assert random.getstate() == before


@pytest.mark.parametrize(
    ("variable", "code"),
    [("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"), ("AWS_ACCESS_KEY_ID", "InvalidAccessKey")],
)
def test_wrong_credentials_fail_at_once_unquoted(shards, proxy, monkeypatch, variable, code):
    monkeypatch.setenv(variable, "wrong-hush")
    with pytest.raises(ReadError, match=f"{shards}/0.parquet.*{code}.*{variable}") as info:
        sr.read(f"{shards}/0.parquet")
    assert len(proxy.requests) == 2
    assert not any(secret in everything_said(info.value) for secret in ("hush", KEY, SECRET))


def test_a_missing_bucket_fails_at_once(proxy):
    with pytest.raises(ReadError, match="has no bucket 'absent'"):
        sr.read("s3://absent/train/")
    assert len(proxy.requests) == 1


def test_profiles_work(minio, shards, tmp_path, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    (folder := tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n"
    (folder / "credentials").write_text(f"[lab]\n{keys}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert len(sr.read(shards)) == 200
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(ReadError, match=r"typo.*AWS_PROFILE"):
        sr.read(shards)


def test_without_credentials_only_public_buckets_are_read(minio, bucket, shards, monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.delenv(name)
    with pytest.raises(ReadError, match=r"no credentials were found\. Set AWS_ACCESS_KEY_ID"):
        sr.read(shards)

    def allow(action, resource):
        rule = {"Action": action, "Resource": f"arn:aws:s3:::{resource}"}
        rules = [{"Effect": "Allow", "Principal": "*", **rule}]
        policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
        minio.client.put_bucket_policy(Bucket=bucket, Policy=policy)

    allow("s3:ListBucket", bucket)
    with pytest.raises(ReadError, match="access is denied"):
        sr.read(f"{shards}/0.parquet")
    allow("s3:GetObject", f"{bucket}/*")
    data = sr.read(f"{shards}/{{0..3}}.parquet")
    assert [row["id"] for row in rows(data)] == list(range(200))
    with pytest.warns(UserWarning, match="could not be saved.*denied"):
        assert len(sr.read(f"{shards}/0.parquet", index=f"s3://{bucket}/index")) == 50


def test_credentials_reach_no_state_cache_or_pickle(minio, bucket, shards, cache_folder):
    signed = minio.client.generate_presigned_url(
        "get_object", {"Bucket": bucket, "Key": "d/0.parquet"}
    )
    said = [str(pickle.dumps(sr.read(shards)))]
    for url in f"{shards}/0.parquet", signed:
        loader = sr.Loader(data := sr.read(url), global_batch_size=25)
        assert ids_of(loader) == list(range(50))
        said += [repr(data), repr(loader), json.dumps(loader.state_dict())]
    said += [str(path.read_bytes()) for path in cache_folder.rglob("*") if path.is_file()]
    assert not any(secret in "".join(said) for secret in (KEY, SECRET, "Signature"))


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_rewritten_object_is_an_error_and_never_skipped(minio, bucket, shards, on_error):
    data = sr.read(shards)
    minio.upload(bucket, {"d/3.parquet": parquet(range(199, 149, -1))})
    with pytest.raises(ReadError, match=f"{shards}/3.parquet has changed since"):
        list(sr.Loader(data, global_batch_size=10, on_error=on_error, max_skipped_share=1))
    assert sr.read(shards)[150]["id"] == 199


@pytest.mark.parametrize("fault", ["deleted", "unreachable"])
def test_a_failure_to_read_is_never_skipped(minio, bucket, shards, monkeypatch, fault):
    monkeypatch.setattr(retries, "PATIENCE_S", 0.2)
    with Proxy(minio.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        data = sr.read(shards)
        if fault == "deleted":
            minio.client.delete_object(Bucket=bucket, Key="d/0.parquet")
        else:
            proxy.close()
        with pytest.raises(ReadError, match=f"Cannot read {shards}/0.parquet"):
            list(sr.Loader(data, global_batch_size=10, on_error="skip", max_skipped_share=1))


WORKERS = """
import sys
import samerun as sr

data = sr.read(sys.argv[1])
assert data[0]["id"] == 0
if sys.argv[2] == "samerun":
    batches = sr.Loader(data, global_batch_size=10, workers=2)
else:
    from torch.utils.data import DataLoader

    batches = DataLoader(data, 10, num_workers=2, multiprocessing_context="fork")
assert [i for batch in batches for i in batch["id"].tolist()] == list(range(200))
assert len(sr.read(sys.argv[1])) == 200
"""


@pytest.mark.parametrize("loader", ["samerun", "torch"])
def test_workers_read_after_their_parent_has(shards, loader):
    assert run_python("-c", WORKERS, shards, loader) == (0, "")


@pytest.mark.parametrize("place", ["bucket", "folder"])
def test_a_shared_index_spares_reading_the_data(minio, bucket, proxy, new_cache, tmp_path, place):
    lines = [f'{{"id": {i}}}\n'.encode() for i in range(30)]
    minio.upload(bucket, {f"d/{i}.jsonl": b"".join(lines[10 * i :][:10]) for i in range(3)})
    index = f"s3://{bucket}/index" if place == "bucket" else tmp_path / "index"
    sr.read(f"s3://{bucket}/d", index=index)
    assert any(".jsonl" in request for request in proxy.requests)
    new_cache()
    proxy.reset()
    data = sr.read(f"s3://{bucket}/d", index=index)
    assert [line for line in proxy.requests if ".jsonl" in line or "PUT" in line] == []
    assert rows(data) == [{"id": i} for i in range(30)]


@pytest.fixture(scope="module")
def blocks(minio, tmp_path_factory):
    """The URL of 200 blocks of 24 rows, their size, and a folder for their index."""
    minio.client.create_bucket(Bucket="blocks")
    files = {
        f"{i}.parquet": parquet(range(2400 * i, 2400 * i + 2400), group_rows=24, padding=1000)
        for i in range(2)
    }
    minio.upload("blocks", files)
    return "s3://blocks", sum(map(len, files.values())), tmp_path_factory.mktemp("index")


@pytest.mark.parametrize("micro_batch_size", [None, 10])
@pytest.mark.parametrize("world_size", range(1, 9))
def test_all_ranks_together_fetch_little_more_than_the_data(
    blocks, proxy, new_cache, world_size, micro_batch_size
):
    (url, size, index), ids, fetched = blocks, [], 0
    for rank in range(world_size):
        new_cache()
        data = sr.read(url, index=index)
        proxy.reset()
        loader = sr.Loader(
            data,
            global_batch_size=240,
            micro_batch_size=micro_batch_size,
            shuffle="blocks",
            world=sr.World(rank=rank, world_size=world_size),
        )
        ids += ids_of(step.batch for step in loader.steps())
        fetched += sum(proxy.sizes)
    assert sorted(ids) == list(range(4800))
    assert 0.95 * size <= fetched <= 1.5 * size


def test_blocks_are_fetched_before_they_are_asked_for(shards, proxy):
    data = sr.read(shards)
    proxy.reset()
    batches = iter(sr.Loader(data, global_batch_size=10))
    first = next(batches)
    wait_until(lambda: len(proxy.requests) >= 20, "all 20 blocks to be requested")
    assert ids_of([first, *batches]) == list(range(200))
    assert len(proxy.requests) == 20
