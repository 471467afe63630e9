"""The real command and function, from start to end."""

import json
import os
import shutil

import pytest

import samerun
from samerun._cli import main

from harness import Python, is_running, wait_until
from reading import reference_module

HOSTILE = """
from neighbour import TEXT
def make(count):
    print("chatter")
    return [[f"{TEXT} {i}", f"other {i}"] for i in range(6)]
"""
HANGS = """
import os, pathlib, subprocess, time
def make(workers):
    child = subprocess.Popen(["sleep", "600"])
    for pid in (os.getpid(), child.pid):
        pathlib.Path(__file__).with_name(f"{pid}.pid").touch()
    yield [1, 2]
    time.sleep(600)
"""
COLLECTIVE = """
import torch, torch.distributed as dist
class Loader:
    def __iter__(self):
        for step in range(3 + dist.get_rank()):
            dist.all_reduce(torch.ones(1))
            yield [step * 2 + dist.get_rank()]
def make(workers):
    return Loader()
"""
WORKER_HANGS = """
import time, torch
class Rows(list):
    def __getitem__(self, index):
        time.sleep(600)
def make(workers):
    return torch.utils.data.DataLoader(Rows([0]), num_workers=workers)
"""
DROPS = """
import samerun
def make(workers):
    return samerun.Loader(range(53), global_batch_size=8, shuffle=True, last_batch="drop")
"""
PARTLY_SHARED = """
import os
def make(workers):
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    mine = range(20_000) if ranks == 1 else range(rank * 6_000, rank * 6_000 + 10_000)
    rows = [f"<img src=x onerror=alert({i})>" for i in mine]
    return [rows[start : start + 100] for start in range(0, len(rows), 100)]
"""


@pytest.fixture
def audit(tmp_path, capfd):
    def run(source, *options):
        (tmp_path / "mine.py").write_text(source)
        return main(["audit", f"{tmp_path}/mine.py:make", *map(str, options)]), *capfd.readouterr()

    return run


def pids(folder):
    return [int(path.stem) for path in folder.glob("*.pid")]


@pytest.mark.usefixtures("without_torch")
def test_findings_are_json_whatever_the_loader_prints_and_text_is_escaped(audit, tmp_path):
    (tmp_path / "neighbour.py").write_text("TEXT = '<script>'")
    code, out, err = audit(HOSTILE, "--json", "--html", tmp_path / "page.html")
    (finding,) = json.loads(out)["findings"]
    assert (code, err, finding["code"]) == (1, "", "duplicate-samples")
    assert finding["counts"] == {"epoch": 0, "rows": 24, "duplicates": 12, "samples": 12}
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


@pytest.mark.usefixtures("without_torch")
def test_a_closure_is_audited_whatever_launcher_is_around(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "5")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "8")
    size = 6

    def make(workers):
        return samerun.Loader(range(30), global_batch_size=size, shuffle=True)

    report = samerun.audit(make, ranks=3)
    assert (report.findings, report.complete) == ([], True)
    assert str(report).endswith("No findings.")


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_launches_share_no_hash_seed(audit, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    source = "def make(workers): return [list({f'row {i}' for i in range(50)})]"
    code, out, _ = audit(source, "--ranks", 1)
    assert code == 1
    assert "not-reproducible" in out


@pytest.mark.usefixtures("without_torch")
@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ("def make(workers):\n    return 1 / 0", [], 'mine.py", line 2, in make'),
        ("def make(workers): return [{'id': [1]}]", ["--key", "name"], "which has: id"),
        pytest.param("import os\nos._exit(7)", [], "exit code 7", marks=pytest.mark.slow),
        pytest.param("def other(): ...", [], "no function named 'make'", marks=pytest.mark.slow),
        pytest.param("def make(workers): return []", [], "no samples", marks=pytest.mark.slow),
    ],
)
def test_a_loader_that_cannot_run_is_exit_code_2(audit, source, options, complaint):
    code, out, err = audit(source, "--json", *options)
    assert (code, out) == (2, "")
    assert complaint in err


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_a_hang_is_located_and_leaves_no_process(audit, tmp_path):
    code, _, err = audit(HANGS, "--timeout", 3)
    assert code == 2
    assert 'mine.py", line 8 in make' in err
    assert len(pids(tmp_path)) == 4
    wait_until(lambda: not any(map(is_running, pids(tmp_path))), "the processes to end", 10)


@pytest.mark.slow
def test_a_hang_in_a_worker_is_located_there(audit):
    reference_module("torch")
    code, _, err = audit(WORKER_HANGS, "--ranks", 1, "--timeout", 5)
    assert code == 2
    assert 'mine.py", line 5 in __getitem__' in err


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_the_page_marks_no_fault_where_none_was_found(audit, tmp_path):
    assert audit(DROPS, "--html", tmp_path / "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text()
    assert '<rect class="once"' in page
    assert '<rect class="never"' not in page


@pytest.mark.slow
@pytest.mark.usefixtures("without_torch")
def test_killing_the_audit_leaves_no_process(tmp_path):
    (tmp_path / "mine.py").write_text(HANGS)
    command = ["-m", "samerun", "audit", "mine.py:make"]
    with Python(*command, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}):
        wait_until(lambda: len(pids(tmp_path)) == 4, "the ranks")
    wait_until(lambda: not any(map(is_running, pids(tmp_path))), "the processes to end", 10)


@pytest.mark.slow
def test_a_rank_left_alone_in_a_collective_is_diagnosed(audit):
    reference_module("torch")
    code, out, _ = audit(COLLECTIVE, "--json")
    (finding,) = json.loads(out)["findings"]
    assert (code, finding["code"], finding["counts"]["steps"]) == (1, "uneven-steps", [3, 4])


@pytest.mark.engines
@pytest.mark.usefixtures("without_torch")
def test_a_browser_draws_the_page_and_fetches_nothing(audit, tmp_path):
    playwright = reference_module("playwright.sync_api")
    if not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    path = tmp_path / "page.html"
    assert audit(PARTLY_SHARED, "--html", path)[0] == 1
    assert path.stat().st_size < 200_000
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page, requests = browser.new_page(offline=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.screenshot(path=tmp_path / "page.png", full_page=True)
        assert requests == [path.as_uri()]
        assert page.locator("img, script").count() == 0
        assert "<img src=x onerror=alert(6000)>" in page.inner_text("section")
        picture = page.locator("svg").first
        for row, mark, columns in [
            ("rank 0", "once", 48),
            ("rank 1", "twice", 32),
            ("no rank", "never", 32),
        ]:
            bars = picture.locator(f'[data-row="{row}"] .{mark}')
            assert bars.count() == columns
            assert bars.first.is_visible()
        browser.close()
