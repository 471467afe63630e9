"""`hf://` URLs, through the real huggingface_hub client and a Hub on loopback."""

import hashlib
import io
import json
import pickle
import re
import time
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import samerun as sr

from servers import Scripted, isolate, part_of

pytestmark = pytest.mark.engines

REPOSITORY = "hf://datasets/ann/numbers"
SIGNATURE = "?credential=a%2Fb"


def parquet(values):
    sink = io.BytesIO()
    pq.write_table(pa.table({"n": values}), sink, row_group_size=10, compression="none")
    return sink.getvalue()


class Hub(Scripted):
    """Parquet files are large files, behind a signed redirect. The others are served in place."""

    def __init__(self):
        super().__init__(self._answer)
        self.files, self.limits, self.is_mirror = {}, {}, False

    @property
    def api_calls(self):
        return sum(" /api/" in request for request in self.requests)

    def _answer(self, request):
        path = unquote(urlsplit(request.path).path)
        if headers := self.limits.pop(path.split("/")[1], None):
            return 429, headers, b""
        if path.startswith("/storage/"):
            data, is_signed = self.files[path[9:]], request.path.endswith(SIGNATURE)
            etag = {"ETag": hashlib.md5(data).hexdigest()}
            return part_of(data, request, etag) if is_signed else (403, {}, b"")
        if request.headers["Authorization"] != "Bearer hf_test":
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if match := re.fullmatch(r"/api/datasets/ann/numbers/tree/main/?(.*)", path):
            entries = [self._entry(name) for name in self.files if not match[1]]
            absent = 404, {"X-Error-Code": "EntryNotFound"}, b""
            return (200, {}, json.dumps(entries).encode()) if entries else absent
        if path.startswith("/api/"):
            return 200, {}, b'{"id": "ann/numbers"}'
        entry = self._entry(name := path.removeprefix("/datasets/ann/numbers/resolve/main/"))
        if "lfs" not in entry:
            return part_of(self.files[name], request, {"ETag": f'"{entry["oid"]}"'})
        etag = {} if self.is_mirror else {"X-Linked-Etag": f'"{entry["lfs"]["oid"]}"'}
        return 302, {"Location": f"{self.url}/storage/{name}{SIGNATURE}", **etag}, b""

    def _entry(self, name):
        data = self.files[name]
        oid, sha256 = hashlib.sha1(data).hexdigest(), hashlib.sha256(data).hexdigest()
        large = {"lfs": {"oid": sha256, "size": len(data), "pointerSize": 130}}
        entry = {"type": "file", "path": name, "size": len(data), "oid": oid}
        return entry | large if name.endswith(".parquet") else entry


@pytest.fixture
def hub(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    with Hub() as server:
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path, "HF_TOKEN": "hf_test"}
        for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": 1}).items():
            monkeypatch.setenv(name, str(value))
        constants = pytest.importorskip("huggingface_hub.constants")
        # It reads the variables only once, and another test may have imported it.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        server.files = {"a.parquet": parquet(range(200)), "a.csv": b"n\n1\n2\n"}
        yield server


def numbers(data, **options):
    return [n for batch in sr.Loader(data, global_batch_size=10, **options) for n in batch["n"]]


@pytest.mark.parametrize(("is_mirror", "most_calls"), [(False, 2), (True, 4)])
def test_a_file_of_twenty_row_groups_takes_a_few_api_calls(hub, is_mirror, most_calls):
    hub.is_mirror = is_mirror
    assert numbers(pickle.loads(pickle.dumps(sr.read(f"{REPOSITORY}/a.parquet")))) == [*range(200)]
    assert hub.api_calls <= most_calls


def test_workers_make_no_api_calls(hub):
    data = sr.read(f"{REPOSITORY}/a.parquet").map(dict)
    assert numbers(data, workers=1) == [*range(200)]
    assert hub.api_calls == 2


@pytest.mark.parametrize("pattern", ["part-{00..29}.parquet", "part-*.parquet"])
def test_many_files_take_a_few_api_calls(hub, pattern):
    hub.files = {f"part-{n:02}.parquet": parquet([n]) for n in range(30)}
    assert numbers(sr.read(f"{REPOSITORY}/{pattern}")) == [*range(30)]
    assert hub.api_calls <= 5


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_new_commit_is_an_error_until_the_next_read(hub, name):
    data, before = sr.read(f"{REPOSITORY}/{name}"), len(hub.files[name])
    hub.files = {"a.parquet": parquet(range(8, 208)), "a.csv": b"n\n8\n9\n"}
    assert len(hub.files[name]) == before
    with pytest.raises(OSError, match="has changed since"):
        data[0]
    assert sr.read(f"{REPOSITORY}/{name}")[0] == {"n": 8}


@pytest.mark.parametrize(
    "limits", [{"api": {"RateLimit": '"api";r=0;t=1'}}, {"datasets": {"Retry-After": "1"}}]
)
def test_a_rate_limit_is_waited_out(hub, limits, caplog):
    hub.limits, began = dict(limits), time.monotonic()
    assert numbers(sr.read(f"{REPOSITORY}/a.csv")) == [1, 2]
    assert time.monotonic() - began >= 1
    assert "is limiting requests. Waiting 1 s" in caplog.text
