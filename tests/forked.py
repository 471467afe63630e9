"""Run a function on several real ranks, forked from a server that has already imported torch."""

import contextlib
import multiprocessing
import os
import sys
import traceback
import warnings
from typing import NamedTuple

import cloudpickle

from harness import TESTS, rank_variables

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "samerun.torch",
        "torch.distributed.checkpoint",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
    ]
)


class Ended(NamedTuple):
    """How a rank ended. With no value and no error, `code` says why."""

    code: int
    value: object = None
    error: Exception | None = None
    trace: str = ""


def _rank_main(environment, work, results):
    os.environ.update(environment)
    sys.path.insert(0, str(TESTS))
    warnings.simplefilter("error")
    try:
        outcome = cloudpickle.loads(work)(int(environment["RANK"])), None, ""
    except Exception as error:
        outcome = None, error, traceback.format_exc()
    results.send_bytes(cloudpickle.dumps(outcome))


class Rank:
    def __init__(self, environment, work):
        self._results, theirs = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_rank_main, args=(environment, work, theirs))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def wait(self, timeout_s=200):
        assert self._results.poll(timeout_s), f"a rank is still running after {timeout_s} s"
        try:
            outcome = cloudpickle.loads(self._results.recv_bytes())
        except EOFError:
            outcome = ()
        self._process.join(timeout_s)
        return Ended(self._process.exitcode, *outcome)

    def close(self):
        self._process.kill()
        self._process.join()
        self._results.close()


@contextlib.contextmanager
def start(world_size, function):
    """Start `function(rank)` once per rank, with the variables that torchrun would set."""
    module = sys.modules[function.__module__]
    cloudpickle.register_pickle_by_value(module)  # A test module cannot be imported by name.
    work = cloudpickle.dumps(function)
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Rank(env, work)))
            for env in rank_variables(world_size)
        ]


def endings(world_size, function):
    with start(world_size, function) as ranks:
        return [rank.wait() for rank in ranks]


def values(world_size, function):
    """Return what `function` returns on each rank."""
    ended = endings(world_size, function)
    assert all(each.code == 0 and each.error is None for each in ended), "\n".join(
        f"rank {rank}: exit code {each.code}\n{each.trace}" for rank, each in enumerate(ended)
    )
    return [each.value for each in ended]


def errors(world_size, function):
    """Return what `function` raises on each rank."""
    ended = endings(world_size, function)
    assert all(each.error is not None for each in ended), ended
    return [each.error for each in ended]
