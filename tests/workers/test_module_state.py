"""What a worker finds when it imports the user's modules afresh."""

import os
import signal
import textwrap

import numpy as np
import pytest
import torch.distributed as dist

import samerun as sr

from harness import run_python, run_ranks

SETTINGS = """
import enum, os, random, socket, sqlite3, threading
from dataclasses import dataclass
import numpy as np

class Cfg:
    scale = 1
    class Inner:
        scale = 1

    def method(self):
        return 1

class Mode(enum.Enum):
    A = 1
    B = 2

@dataclass
class Options:
    scale: int = 1

class Client:
    def __init__(self):
        self.scale, self.db = 1, sqlite3.connect(":memory:")

def opened():
    return os.open(__file__, os.O_RDONLY)

def lazy_fd():
    global LAZY_FD
    if LAZY_FD is None:
        LAZY_FD = os.open(__file__, os.O_RDONLY)
    return LAZY_FD

OPTIONS, SMALL, LARGE, CLIENT = Options(), Options(2), Options(9), Client()
ACTIVE, MODE = SMALL, Mode.A
TABLE = {"fn": abs, "array": np.zeros(2), "lock": threading.Lock()}
NOISE, NUMBER = np.random.rand(3), random.getrandbits(60)
MISSING = object()
BY_SENTINEL = {MISSING: 5}
FD, INDIRECT_FD, LAZY_FD, PID = opened(), os.dup(opened()), None, os.getpid()
MIXED = {"fd": opened(), "scale": 1}
SCRATCH = f"scratch-{os.getpid()}"
N3, N4, N5, N6 = 3, 4, 5, 6

def default(options=OPTIONS, missing=MISSING):
    return options.scale, missing is MISSING

def head(fd):
    return os.pread(fd, 7, 1)

def read(expression):
    return repr(eval(expression))

def read_late(_):
    import late
    return repr((late.SCALE, late.NOISE, head(late.FD), random.random()))
"""

CASES = {
    "Cfg.scale, Cfg.Inner.scale, Cfg().method()": "(3, 4, 5)",
    "OPTIONS, default()": "(Options(scale=3), (3, True))",
    "ACTIVE is LARGE, SMALL.scale, LARGE.scale, MODE is Mode.B": "(True, 2, 9, True)",
    "TABLE['fn'](2), TABLE['array'].tolist(), TABLE['lock'].locked()": "(6, [1.0, 1.0], False)",
    "CLIENT.scale, CLIENT.db.execute('select 1').fetchall()": "(3, [(1,)])",
    "BY_SENTINEL[MISSING]": "5",
    "N3, N4, N5, N6": "(4, 5, 6, 7)",
    "head(FD), head(INDIRECT_FD)": "(b'import ', b'import ')",
    "head(lazy_fd()), head(MIXED['fd']), MIXED['scale']": "(b'import ', b'import ', 3)",
    "PID == os.getpid(), SCRATCH == f'scratch-{os.getpid()}'": "(True, True)",
}

SCRIPT = """
import os, sys
taken = [os.open(os.devnull, os.O_RDONLY) for _ in range(5)]
import samerun as sr
import late, settings as s

s.Cfg.scale, s.Cfg.Inner.scale, s.Cfg.method = 3, 4, lambda self: 5
s.OPTIONS.scale = s.CLIENT.scale = s.MIXED["scale"] = late.SCALE = 3
s.ACTIVE, s.MODE = s.LARGE, s.Mode.B
s.TABLE["fn"] = lambda x: 3 * x
s.TABLE["array"] += 1
s.N3, s.N4, s.N5, s.N6 = 4, 5, 6, 7
s.lazy_fd()

def both(data):
    return [next(iter(sr.Loader(data, global_batch_size=99, workers=n))) for n in (0, 1)]

print(*both(sr.Dataset(sys.argv[1:]).map(s.read))[1], sep="\\n")
drawn = sr.Dataset(["NOISE.tolist(), NUMBER"]).map(s.read)
for here, there in map(both, [drawn, sr.Dataset(range(2)).map(s.read_late)]):
    print(here == there)
"""

LATE = """
import os, random
SCALE, NOISE = 1, random.random()
FD = os.open(os.path.join(os.path.dirname(__file__), "settings.py"), os.O_RDONLY)
"""


def write(folder, **modules):
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return folder / "train.py"


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    script = write(tmp_path_factory.mktemp("job"), settings=SETTINGS, late=LATE, train=SCRIPT)
    code, output = run_python(script, *CASES)
    assert code == 0, output
    return dict(zip([*CASES, "drawn", "late"], output.splitlines(), strict=True))


@pytest.mark.parametrize("expression", CASES)
def test_a_worker_has_the_scripts_values_and_its_own_handles(seen, expression):
    assert seen[expression] == CASES[expression]


def test_random_numbers_taken_on_import_are_the_same_in_a_worker(seen):
    assert seen["drawn"] == "True"


def test_a_module_imported_while_reading_has_its_values_and_leaves_the_samples_generators(seen):
    assert seen["late"] == "True"


@pytest.mark.parametrize("setting", ["", "random", "17"])
def test_all_workers_hash_text_alike(monkeypatch, setting):
    monkeypatch.setenv("PYTHONHASHSEED", setting)
    data = sr.Dataset(range(2)).map(lambda _: hash("text"))
    loaders = [sr.Loader(data, global_batch_size=1, workers=n) for n in (1, 2)]
    [found] = {batch.item() for loader in loaders for batch in loader}
    env = {"PYTHONHASHSEED": setting if setting.isdigit() else "0"}
    assert run_python("-c", "print(hash('text'))", env=env) == (0, f"{found}\n")


def test_a_loader_at_the_top_of_an_imported_module_starts_no_workers_in_a_worker(tmp_path):
    data = """
        import os
        import samerun as sr

        depth = int(os.environ.get("DEPTH", 0))
        assert depth < 2, "a worker started a worker"
        os.environ["DEPTH"] = str(depth + 1)

        def double(x):
            return 2 * x

        loader = sr.Loader(sr.Dataset(range(4)).map(double), global_batch_size=2, workers=2)
        BATCHES = [batch.tolist() for batch in loader]
    """
    script = write(tmp_path, data=data, train="import data; print(data.BATCHES)")
    assert run_python(script) == (0, "[[0, 2], [4, 6]]\n")


@pytest.mark.slow
def test_init_at_the_top_of_an_imported_module_joins_nothing_in_a_worker(tmp_path):
    data = """
        import samerun.torch, torch

        samerun.torch.init()

        def has_group(_):
            return torch.distributed.is_initialized()
    """
    train = """
        import data, samerun as sr

        rows = sr.Dataset(range(2)).map(data.has_group)
        print(data.has_group(0), *sr.Loader(rows, global_batch_size=2, workers=1))
    """
    assert run_ranks(2, write(tmp_path, data=data, train=train)) == [(0, "True [False]\n")] * 2


@pytest.mark.slow
def test_a_run_in_a_worker_is_refused_with_the_way_out(tmp_path):
    data = """
        import samerun as sr, torch
        from samerun.torch import Run

        def row(i):
            return i

        model = torch.nn.Linear(1, 1)
        rows = sr.Dataset(range(2)).map(row)
        loader = sr.Loader(rows, global_batch_size=2, micro_batch_size=1, workers=1)
        run = Run("run", model=model, optimizer=torch.optim.SGD(model.parameters()), loader=loader)
    """
    script = write(tmp_path, data=data, train="import data; data.loader.step(0)")
    code, output = run_python(script, cwd=tmp_path)
    assert code == 1
    assert 'under `if __name__ == "__main__":`' in output


@pytest.mark.parametrize("start", [iter, sr.Loader.steps, lambda loader: loader.step(0)])
def test_a_loader_made_before_the_process_group_refuses_to_read(monkeypatch, start):
    detected = sr.Loader(range(8), global_batch_size=4)
    passed = sr.Loader(range(8), global_batch_size=4, world=sr.World(0, 1))
    for name, answer in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    with pytest.raises(RuntimeError, match=r"world_size=1.*world_size=2.*init_process_group"):
        start(detected)
    start(passed)


@pytest.fixture
def mapped(tmp_path):
    """Return a memory map, and a function that puts another file of its size in its place."""
    np.arange(4).tofile(tmp_path / "the rows")
    np.arange(4, 8).tofile(tmp_path / "new")
    rows = np.memmap(tmp_path / "the rows", np.int64, "r")
    return rows, lambda: os.replace(tmp_path / "new", tmp_path / "the rows")


def test_a_memory_map_whose_file_was_replaced_is_refused(mapped):
    rows, replace = mapped
    replace()
    with pytest.raises(ValueError, match=r"the rows was replaced.*workers=0"):
        list(sr.Loader(rows, global_batch_size=4, workers=1))


def test_a_new_worker_refuses_a_file_that_was_replaced_since_the_first(mapped):
    rows, replace = mapped
    data = sr.Dataset(rows).map(lambda row: (row, os.getpid()))
    loader = sr.Loader(data, global_batch_size=4, workers=1)
    [(_, pids)] = loader
    replace()
    os.kill(pids[0], signal.SIGKILL)
    with pytest.warns(UserWarning, match="died"), pytest.raises(sr.SampleError, match="replaced"):
        list(loader)
    loader.close()
