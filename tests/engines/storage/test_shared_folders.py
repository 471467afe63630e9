"""Two nodes that share a folder as over NFS with `nolock`: two bindfs mounts of one folder.

Each mount keeps its own locks, and remembers for 30 s that a name was absent.
"""

import re
import signal
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from harness import wait_until

pytestmark = pytest.mark.engines

PRELUDE = """
import os, socket, time, numpy as np, samerun as sr
from pathlib import Path
node, signs = socket.gethostname()[-1], Path.cwd().parent / "signs"
def say(sign): (signs / sign).touch()
def hear(sign):
    while not (signs / sign).exists(): time.sleep(0.01)
def together(): say(f"ready-{node}"), hear("ready-a"), hear("ready-b")
"""


class Nodes:
    def __init__(self, sandbox):
        sandbox.require(programs=["bindfs"])
        self._sandbox, self.server = sandbox, sandbox.folder / "server"
        self.signs = sandbox.folder / "signs"
        for folder in self.server, self.signs:
            folder.mkdir()
        for node in "ab":
            (sandbox.folder / node).mkdir()
            sandbox.run("bindfs", "-o", "negative_timeout=30", self.server, sandbox.folder / node)

    def start(self, node, code, **variables):
        """Run code on a node, whose home and working folder are the shared one."""
        home = self._sandbox.folder / node
        named = ["unshare", "--uts", "sh", "-c", f'hostname node-{node} && exec "$@"', "sh"]
        command = [*named, sys.executable, "-W", "error", "-c", PRELUDE + code]
        variables = {name: value.format(home=home) for name, value in variables.items()}
        return self._sandbox.start(*command, env={"HOME": str(home), **variables}, cwd=home)

    def both(self, code, **variables):
        return [each() for each in [self.start(node, code, **variables) for node in "ab"]]

    def say(self, sign):
        (self.signs / sign).touch()

    def hear(self, sign):
        wait_until((self.signs / sign).exists, sign)


@pytest.fixture
def nodes(sandbox):
    return Nodes(sandbox)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "{home}/xdg"},
        {"SAMERUN_CACHE_DIR": "{home}/c", "SAMERUN_CACHE_SIZE": "12MB"},
    ],
    ids=["default", "xdg", "evicting"],
)
def test_nodes_that_decode_the_same_blocks_at_once_read_the_right_values(nodes, variables):
    table = pa.table({"x": np.arange(4_000_000)})
    pq.write_table(table, nodes.signs / "x.parquet", row_group_size=100_000)
    (nodes.signs / "x.txt").write_text("".join(f"{n}\n" for n in range(200_000)))
    code = """
together()
for name, column, rows in ("x.parquet", "x", 4_000_000), ("x.txt", "text", 200_000):
    loader = sr.Loader(sr.read(signs / name, index="indexes"), global_batch_size=50_000)
    got = np.concatenate([np.asarray(batch[column], int) for batch in loader])
    assert np.array_equal(got, np.arange(rows))
"""
    nodes.both(code, **variables)
    assert not list(nodes.server.rglob("*.part"))
    assert len(list((nodes.server / "indexes").iterdir())) == 2


@pytest.mark.parametrize(
    ("caches", "entries"), [(400, 1), (1, 6_000)], ids=["new caches", "a full cache"]
)
def test_nodes_that_evict_each_others_work_keep_using_the_cache(nodes, caches, entries):
    code = f"""
import random
from samerun._storage.cache.store import Cache, key_of
for n in range({caches}):
    say(f"{{n}}{{node}}"), hear(f"{{n}}a"), hear(f"{{n}}b")
    time.sleep(-time.time() % 0.02 + random.random() * 0.004)
    cache = Cache(os.path.abspath(f"{{n}}/cache"), limit=50_000)
    for key in random.choices(range(12), k={entries}):
        data = bytes([key]) * 10_000
        entry = cache.get(key_of("block", key), lambda write: write(data), "a block")
        assert entry.path and entry.data == data
"""
    nodes.both(code)


COMPUTED = """
def slow(x):
    with open("../signs/calls", "a") as calls:
        calls.write("."), time.sleep(0.01)
    if x == 150 and os.path.exists("../signs/kill"):
        os.unlink("../signs/kill")
        os.kill(os.getpid(), 9)
    return {"x": np.full(999, x)}
data = sr.Dataset(range(200)).map(slow)
def check(data): assert [row["x"].tolist() for row in data] == [[x] * 999 for x in range(200)]
"""


def test_nodes_compute_a_cached_result_once(nodes):
    nodes.both(COMPUTED + "together(); check(data.cache(workers=0))")
    assert (nodes.signs / "calls").stat().st_size == 200


def test_another_node_continues_a_killed_cache_call(nodes):
    code = "from samerun._storage.locks import lease; lease.WORK_PATIENCE_S = 3\n" + COMPUTED
    nodes.say("kill")
    nodes.start("a", code + "data.cache(workers=0)")(code=-signal.SIGKILL)
    nodes.start("b", code + "check(data.cache(workers=0))")()
    assert 200 < (nodes.signs / "calls").stat().st_size < 250


def test_eviction_spares_a_result_that_another_node_reads(nodes):
    made = "def made(n): return sr.Dataset([n]).map(lambda x: np.full(400_000, x, 'u1')).cache()\n"
    reading = "kept = made(7); say('kept'); hear('full'); assert (kept[0] == 7).all()"
    reader = nodes.start("a", made + reading, SAMERUN_CACHE_SIZE="1MB")
    nodes.hear("kept")
    [path] = nodes.server.rglob("*.result")
    nodes.start("b", made + "for n in range(3): made(n)", SAMERUN_CACHE_SIZE="1MB")()
    assert path.exists()
    assert len(list(nodes.server.rglob("*.result"))) < 4
    nodes.say("full")
    reader()


def test_ranks_on_two_nodes_save_once_and_both_find_the_folder(nodes):
    code = COMPUTED + "together(); data.save('saved/data', workers=0); check(sr.read('saved/data'))"
    ranks = [nodes.start(n, code, RANK=str(r), WORLD_SIZE="2") for r, n in enumerate("ab")]
    for rank in ranks:
        rank()
    assert (nodes.signs / "calls").stat().st_size == 200
    assert [path.name for path in (nodes.server / "saved").iterdir()] == ["data"]


def test_a_node_finds_an_index_that_it_once_looked_for_in_vain(nodes):
    (nodes.signs / "a.jsonl").write_text('{"n": 1}\n')
    (nodes.server / "indexes").mkdir()
    read = "assert sr.read(signs / 'a.jsonl', index='indexes')[0] == {'n': 1}"
    nodes.start("a", read, SAMERUN_CACHE_DIR="{home}/first")()
    [index] = (nodes.server / "indexes").iterdir()
    index.rename(nodes.server / "aside")
    late = f"""
assert not os.path.exists("indexes/{index.name}")
say("looked"), hear("back")
from samerun._sources.formats.json.jsonl import JsonLines
JsonLines.index = None
{read}
"""
    reader = nodes.start("b", late, SAMERUN_CACHE_DIR="{home}/second")
    nodes.hear("looked")
    (nodes.server / "aside").rename(index)
    nodes.say("back")
    reader()


def test_the_launcher_finds_a_slurm_log_that_appears_after_it_first_looked(nodes):
    code = """
from samerun._launch.slurm.engine import LogTail
tail = LogTail(os.path.abspath("job.log"), 0)
tail.copy(), say("looked"), hear("written"), tail.copy()
"""
    launcher = nodes.start("a", code)
    nodes.hear("looked")
    (nodes.server / "job.log").write_text("the job's output\n")
    nodes.say("written")
    assert launcher() == "the job's output\n"


TRAINING = """
import torch
from samerun.torch import Run
model = torch.nn.Linear(1, 1)
loader = sr.Loader(torch.ones(8, 1), global_batch_size=1, micro_batch_size=1)
began = time.monotonic()
run = Run("run", model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), loader=loader,
          checkpoint_every=1)
print(f"began after {time.monotonic() - began:.0f} s", flush=True)
for step in run.steps():
    run.backward(step, lambda batch: model(batch).mean())
    if step.number == 4 and node == "a":
        print("at step 4", flush=True), hear("go on")
    run.log({"one": 1})
"""


def test_a_live_run_keeps_out_another_node_and_a_frozen_one_gives_way(nodes):
    first = nodes.start("a", TRAINING)
    first.wait_for("at step 4")
    refusal = nodes.start("b", TRAINING)(code=1)
    assert re.search(r"in use by another live run \(process \d+ on node-a\)", refusal)

    first.process.suspend()  # To the other node, that is the same as a kill.
    waited_s = int(re.search(r"began after (\d+) s", nodes.start("b", TRAINING)())[1])
    assert 8 <= waited_s < 90  # It includes the loading of torch's checkpoints.
    journal = (nodes.server / "run" / "journal.jsonl").read_bytes()
    for process in first.process, first.process.parent():  # nsenter stops along with its child.
        process.resume()
    nodes.say("go on")
    assert "has taken over" in first(code=1)
    assert (nodes.server / "run" / "journal.jsonl").read_bytes() == journal
