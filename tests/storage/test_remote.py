"""Faults that a real server does not produce on request. MinIO is in engines/storage/test_s3.py."""

import base64
import dataclasses
import io
import json
import pickle
import random
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr
from samerun._storage.file import ReadError
from samerun._storage.listing import list_files
from samerun._storage.remote import read_url, retries, write_url

from harness import free_port, run_python
from reading import rows
from servers import Scripted, Web, everything_said, isolate, part_of

DATA = random.Random(0).randbytes(20_000)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # One for the module, because each new endpoint costs a new S3 client.
    with pytest.MonkeyPatch.context() as patch, Web() as web:
        isolate(patch, tmp_path_factory.mktemp("home"))
        patch.setenv("AWS_ENDPOINT_URL", web.url)
        patch.setattr(retries, "FIRST_PAUSE_S", 0.001)
        yield web


@pytest.fixture(autouse=True)
def web(server):
    server.files, server.faults, server.requests = {"/bucket/a": DATA}, [], []
    server.has_ranges, server.has_etags, server.etag = True, True, None
    return server


@pytest.fixture(params=["http", "s3"])
def url(request, web):
    return f"{web.url}/bucket/a" if request.param == "http" else "s3://bucket/a"


def listed(url):
    [file], _ = list_files(url)
    return file


def parquet(values):
    pq.write_table(pa.table({"n": values}), sink := io.BytesIO(), row_group_size=4)
    return sink.getvalue()


def test_transient_faults_are_retried_without_the_global_generator(web, url):
    file, before = listed(url), random.getstate()
    web.faults = [503, "cut", "short", "drop", 500, 429]
    assert file.read(100, 9_000) == DATA[100:9_000]
    assert (web.faults, random.getstate()) == ([], before)


def test_many_threads_read_at_once_without_the_global_generator(url):
    file, before = listed(url), random.getstate()
    with ThreadPoolExecutor(40) as pool:
        parts = pool.map(lambda at: file.read(at, at + 250), range(0, len(DATA), 250))
    assert (b"".join(parts), random.getstate()) == (DATA, before)


def test_retries_end(web, url, monkeypatch):
    file = listed(url)
    monkeypatch.setattr(retries, "PATIENCE_S", 0.05)
    web.faults = [503] * 1000
    with pytest.raises(ReadError, match=f"Cannot read {url}: .*503. Gave up on {web.url}"):
        file.read(0, 10)


@pytest.mark.parametrize("headers", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_wait_that_the_server_asks_for_outlasts_the_patience(
    web, url, headers, monkeypatch, caplog
):
    file, began = listed(url), time.monotonic()
    monkeypatch.setattr(retries, "PATIENCE_S", 0)
    web.faults = [(429, headers)]
    assert file.read(0, 10) == DATA[:10]
    assert time.monotonic() - began >= 1
    assert f"{web.url} is limiting requests. Waiting 1 s" in caplog.text


def test_a_wait_of_days_is_an_error(web, url):
    file = listed(url)
    web.faults = [(503, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"})]
    with pytest.raises(ReadError, match=r"asks for \d+ s of waiting"):
        file.read(0, 10)


def test_a_redirect_is_sent_as_written_and_credentials_stay_on_their_host(web):
    signed = "/bucket/%61?credential=a%2Fb%3Ac&name=%7E+x"
    start = web.url.replace("//", "//ann:hush@") + "/start"
    web.faults = [(302, {"Location": f"{web.url}{signed}&more=a b#top"})]
    assert read_url(start) == DATA
    assert web.requests[-1] == f"GET {signed}&more=a%20b"
    assert "Authorization" in web.last_headers
    with Web() as other:
        other.files = web.files
        web.faults = [(307, {"Location": "next"}), (302, {"Location": other.url + signed})]
        assert read_url(start) == DATA
        assert (web.requests[-1], other.requests) == ("GET /next", [f"GET {signed}"])
        assert "Authorization" not in other.last_headers


@pytest.mark.parametrize("target", ["/bucket/a", "file:///a"])
def test_redirects_that_lead_nowhere_are_an_error(web, target):
    web.faults = [(302, {"Location": target})] * 20
    with pytest.raises(ReadError, match="lead nowhere"):
        read_url(f"{web.url}/bucket/a")


def test_a_directory_bucket_is_listed_by_whole_folders_and_in_any_order(monkeypatch):
    """S3 Express refuses StartAfter, and a prefix that does not end in a slash."""
    keys = [f"d/{name}{n:02}.csv" for name in ("part-", "other-") for n in range(40)][::-1]

    def answer(request):
        path, query = urlsplit(request.path).path, parse_qs(urlsplit(request.path).query, True)
        if "list-type" not in query:
            is_there = path.split("/", 2)[-1] in keys
            return part_of(DATA, request, {"ETag": '"1"'}) if is_there else (404, {}, b"")
        [prefix] = query["prefix"]
        if "start-after" in query or not prefix.endswith("/"):
            return 400, {}, b"<Error><Code>InvalidRequest</Code></Error>"
        entry = "<Contents><Key>{}</Key><Size>20000</Size><ETag>1</ETag></Contents>"
        entries = "".join(entry.format(key) for key in keys if key.startswith(prefix))
        return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()

    folder = "s3://b--use1-az4--x-s3/d"
    with Scripted(answer) as express:
        monkeypatch.setenv("AWS_ENDPOINT_URL", express.url)
        for pattern in "part-*.csv", "part-{00..39}.csv":
            files, _ = list_files(f"{folder}/{pattern}")
            assert [file.name for file in files] == [f"part-{n:02}.csv" for n in range(40)]


def test_a_silent_server_times_out(web, url, monkeypatch):
    monkeypatch.setattr(retries, "READ_TIMEOUT_S", 0.3)
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "impatient")  # Other settings make another client.
    file = listed(url)
    web.faults = ["hang"]
    assert (file.read(0, 10), web.faults) == (DATA[:10], [])


@pytest.mark.parametrize(("status", "cause"), [(403, "denied"), (404, "does not exist")])
def test_refusals_are_not_retried(web, url, status, cause):
    file = listed(url)
    web.faults = [status, status]
    with pytest.raises(ReadError, match=f"Cannot read {url}: .*{cause}"):
        file.read(0, 10)
    assert web.faults == [status]


@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_server_that_never_answered_gets_little_patience(scheme, monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setattr(retries, "FIRST_CONTACT_S", 0.0)
    monkeypatch.setattr(retries, "PATIENCE_S", 1e9)
    url = f"http://me:hush@{address}/a?sig=hush" if scheme == "http" else "s3://bucket/a"
    with pytest.raises(ReadError, match=f"connection refused. Gave up on http://{address}") as info:
        sr.read(url)
    assert "hush" not in everything_said(info.value)


@pytest.mark.parametrize("new", [DATA[::-1], DATA + b"more", b"short"], ids=len)
def test_a_rewritten_file_is_noticed_though_the_server_ignores_if_match(web, url, new):
    file = listed(url)
    web.files["/bucket/a"] = new
    with pytest.raises(ReadError, match=f"{url} has changed since"):
        file.read(10, 20)
    assert listed(url).key != file.key


def test_keys_differ_between_endpoints_unless_the_etag_is_a_hash(web, monkeypatch):
    with Web() as other:
        other.files = web.files
        keys = []
        for server in web, other:
            monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
            for etag in None, "version-1":
                server.etag = etag
                keys.append(listed("s3://bucket/a").key)
    assert keys[0] == keys[2]
    assert keys[1] != keys[3]


def test_fsspecs_settings_for_s3_apply(web, monkeypatch):
    settings = {"requester_pays": True, "key": "ann", "secret": "hush"}
    monkeypatch.setattr("fsspec.config.conf", {"s3": settings})
    assert listed("s3://bucket/a").read(0, 5) == DATA[:5]
    assert web.last_headers["x-amz-request-payer"] == "requester"
    assert "Credential=ann/" in web.last_headers["Authorization"]


def test_a_key_that_cannot_be_sent_is_not_quoted(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "hush\n")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hush")
    with pytest.raises(ReadError, match="AWS_ACCESS_KEY_ID") as info:
        sr.read("s3://bucket/a")
    assert "hush" not in everything_said(info.value)


def test_a_file_can_be_pickled_and_rebuilt_from_another(web, url):
    web.files["/bucket/b"] = b"other"
    (a, b), _ = list_files(url[:-1] + "{a,b}")
    rebuilt = dataclasses.replace(a, location=b.location, size=b.size, version=b.version)
    assert (rebuilt.key, pickle.loads(pickle.dumps(rebuilt)).read(0, 5)) == (b.key, b"other")


def test_an_s3_server_without_ranges_is_refused(web):
    web.has_ranges = False
    with pytest.raises(ReadError, match="ignores ranges"):
        listed("s3://bucket/a").read(5, 10)


@pytest.mark.parametrize("has_etags", [True, False])
@pytest.mark.parametrize("has_ranges", [True, False])
def test_http_files_read_like_local_ones(web, tmp_path, has_ranges, has_etags):
    web.has_ranges, web.has_etags = has_ranges, has_etags
    for number, content in enumerate([parquet(range(10)), b"", parquet(range(10, 30))]):
        web.files[f"/my data/é{number}.parquet"] = content
        (tmp_path / f"é{number}.parquet").write_bytes(content)
    url = f"{web.url}/my data/é{{0..2}}.parquet"
    remote, local = sr.read(url), sr.read(tmp_path)
    assert rows(remote) == [{"n": n} for n in range(30)]
    remote_state, local_state = (
        sr.Loader(data, global_batch_size=4).state_dict() for data in (remote, local)
    )
    assert remote_state == local_state
    assert has_ranges or web.requests.count("GET /my%20data/%C3%A90.parquet") <= 3
    web.files["/my data/é0.parquet"] = parquet(range(50, 60))
    assert sr.read(url)[0] == {"n": 50}


@pytest.mark.parametrize("has_etags", [True, False])
def test_a_whole_download_is_retried_and_tied_to_its_version(web, has_etags):
    web.has_ranges, web.has_etags, web.files["/bucket/b"] = False, has_etags, DATA
    (a, b), _ = list_files(f"{web.url}/bucket/{{a,b}}")
    web.faults, web.files["/bucket/b"] = ["cut", 503], DATA[::-1]
    assert a.read(19_000, 20_000) == DATA[19_000:]
    with pytest.raises(ReadError, match="has changed"):
        b.read(0, 1)


def test_a_range_that_is_ignored_once_gives_the_right_bytes(web):
    file = listed(f"{web.url}/bucket/a")
    web.faults = ["whole"]
    assert file.read(7, 70) == DATA[7:70]


def test_a_missing_http_file_is_named(web):
    with pytest.raises(FileNotFoundError, match=f"{web.url}/bucket/b'.* brace pattern"):
        sr.read(f"{web.url}/bucket/{{a,b}}?token=hush")


def test_credentials_in_a_url_reach_only_the_server(web, cache_folder):
    web.files["/a.parquet"] = parquet(range(9))
    url = web.url.replace("//", "//ann:hush%2F1@") + "/a.parquet?X-Amz-Signature=hush%2F2&v=1"
    data, file = sr.read(url), listed(url)
    assert rows(data) == [{"n": n} for n in range(9)]
    assert web.requests[-1] == "GET /a.parquet?X-Amz-Signature=hush%2F2&v=1"
    assert base64.b64decode(web.last_headers["Authorization"].split()[1]) == b"ann:hush/1"
    web.faults = [403]
    with pytest.raises(ReadError) as info:
        file.read(0, 1)
    state = json.dumps(sr.Loader(data, global_batch_size=2).state_dict())
    said = [repr(data), repr(file), repr(vars(file.store)), file.key, state]
    said += [everything_said(info.value)]
    said += [str(path.read_bytes()) for path in cache_folder.rglob("*") if path.is_file()]
    assert "hush" not in "".join(said)
    assert listed(url.replace("hush", "renewed")).key == file.key
    assert listed(url.replace("v=1", "v=2")).key != file.key


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://key:hush@bucket/a", "AWS_ACCESS_KEY_ID"),
        ("s3://key:hush/hush@bucket/a", "Percent-encode"),
        ("s3://bucket/a?X-Amz-Signature=hush", "presigned"),
        ("http://ann:hush#@127.0.0.1/a", "Percent-encode"),
        ("http://127.0.0.1/a?id={1,2}&token=hush", "differ only after"),
        ("zip://a.csv::http://ann:hush@127.0.0.1/a.zip", "Chained"),
        ("nowhere://ann:hush@127.0.0.1/a", "knows no nowhere://"),
    ],
)
def test_unusable_urls_are_refused_without_being_repeated(url, cause):
    with pytest.raises(ValueError, match=cause) as info:
        sr.read(url)
    assert "hush" not in everything_said(info.value)


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_package_is_named(scheme, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=package):
        sr.read(f"{scheme}://bucket/a")


def test_http_is_read_only(web):
    assert (read_url(f"{web.url}/bucket/a"), read_url(f"{web.url}/bucket/b")) == (DATA, None)
    with pytest.raises(ReadError, match="read-only"):
        write_url(f"{web.url}/bucket/b", memoryview(b"x"))


@pytest.fixture
def memory():
    yield (root := f"memory://{uuid.uuid4().hex}")
    fsspec.filesystem("memory").rm(root, recursive=True)


def test_other_schemes_go_through_fsspec(memory):
    for name, values in {"d/a": [1], "d/sub/b": [2], "d/_c": [3], "d2/a": [4]}.items():
        write_url(f"{memory}/{name}.parquet", memoryview(parquet(values)))
    assert rows(sr.read(f"{memory}/d", index=f"{memory}/index")) == [{"n": 1}, {"n": 2}]
    assert len(list_files(f"{memory}/index")[0]) == 2
    assert rows(sr.read(f"{memory}/d*/?.parquet")) == [{"n": 1}, {"n": 4}]
    assert read_url(f"{memory}/absent") is None
    file = listed(f"{memory}/d/a.parquet")
    write_url(file.location, memoryview(parquet([5])))
    with pytest.raises(ReadError, match="has changed"):
        file.read(0, 4)


def test_brackets_that_match_nothing_are_explained(memory):
    write_url(f"{memory}/set [1]/a.csv", memoryview(b"n\n1\n"))
    with pytest.raises(FileNotFoundError, match="brackets are a wildcard"):
        list_files(f"{memory}/set [1]/*.csv")
    assert listed(f"{memory}/set [[]1]/*.csv").size == 4


def test_a_url_in_a_path_object_is_still_a_url(memory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_url(f"{memory}/a.parquet", memoryview(parquet([1])))
    assert rows(sr.read(Path(memory, "a.parquet"), index=Path(memory, "index"))) == [{"n": 1}]
    assert len(list_files(f"{memory}/index")[0]) == 1
    with pytest.raises(ValueError, match=f"{memory}/saved is a URL"):
        sr.Dataset([1]).save(Path(memory, "saved"))
    for name in "SAMERUN_CACHE_DIR", "XDG_CACHE_HOME":
        monkeypatch.delenv("SAMERUN_CACHE_DIR")
        monkeypatch.setenv(name, memory)
        with pytest.raises(ValueError, match=f"{name} must be a local path"):
            sr.Dataset([1]).cache()
    assert not list(tmp_path.iterdir())


FORK_AND_EXIT = """
import os, sys, threading
from samerun._storage.listing import list_files

files = [list_files(url)[0][0] for url in sys.argv[1:]]
first = [file.read(0, 99) for file in files]
if os.fork() == 0:
    sys.exit([file.read(0, 99) for file in files] != first)  # with the interpreter's clean-up
assert os.wait()[1] == 0 and [file.read(0, 99) for file in files] == first

def keep_reading(file, has_read):
    while file.read(0, file.size):
        has_read.set()

for file in files * 2:
    busy = threading.Event()
    threading.Thread(target=keep_reading, args=(file, busy), daemon=True).start()
    busy.wait()
"""


def test_a_fork_and_an_exit_in_mid_request_are_silent(web):
    before = len(web.connections)
    warnings = "-Werror", "-Wignore:This process:DeprecationWarning"
    result = run_python(*warnings, "-c", FORK_AND_EXIT, "s3://bucket/a", f"{web.url}/bucket/a")
    assert result == (0, "")
    assert len(web.connections) - before >= 4
