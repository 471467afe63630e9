"""The program of each rank: `python -m samerun._audit.recording.rank FOLDER`.

It joins the process group, calls the user's function, and writes down what two epochs yield.
It seeds nothing: a launch must be as random as the user's own would be.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import itertools
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from samerun._audit.recording import frameworks
from samerun._audit.recording.plan import AuditPlan, Target
from samerun._audit.recording.probe import WATCHED_BATCHES, Probe
from samerun._audit.recording.rows import BatchDigester
from samerun._audit.trace import (
    UNKNOWN_WORKER,
    Ending,
    EpochEnd,
    EpochStart,
    Event,
    RowDigests,
    TracedStep,
)
from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._storage import atomic

Emit = Callable[[Event], object]

_MAX_STEPS, _MAX_ROWS = 250_000, 1_000_000  # of a rank's epoch, unless max_steps is given
_TIME_SHARES = (0.45, 0.9)  # when each epoch is cut short, as parts of the time that is left
_LINGER_S = 2
_END = object()


class Recorder:
    """Takes one loader through its epochs."""

    def __init__(self, plan: AuditPlan, key: str | None, probe: Probe, emit: Emit) -> None:
        self._plan, self._probe, self._emit = plan, probe, emit
        self._digester = BatchDigester(key)
        self._notes: dict[str, None] = {}

    def record(self, make: Callable[[], object], deadline: float) -> None:
        loader = _checked(make())
        if isinstance(loader, Loader):
            self._try_plain_loop(loader)
        self._probe.take_uses()
        start = time.monotonic()
        for epoch, share in enumerate(_TIME_SHARES):
            if epoch and isinstance(loader, Iterator):
                loader = self._made_again(make)
            called = frameworks.set_epoch(loader, epoch)
            if called and not isinstance(loader, Loader):
                self._note(
                    f"The audit called set_epoch on {' and '.join(called)} before each epoch. "
                    "Your training loop must do so too."
                )
            elif called:
                self._note("The audit called set_epoch on the loader, which does not need it.")
            self._probe.indices.clear()
            self._emit(EpochStart(epoch))
            items = loader.steps() if isinstance(loader, Loader) else iter(loader)
            first = next(items, _END)
            if first is _END and epoch:
                loader = self._made_again(make)  # It wraps an iterator, which is spent.
                frameworks.set_epoch(loader, epoch)
                items = iter(loader)
                first = next(items, _END)
            ending = self._epoch(loader, items, first, start + share * (deadline - start))
            self._emit(EpochEnd(ending, self._probe.take_uses()))
            facts = frameworks.facts_of(loader, self._probe.indices)
            del items
            # Starting an endless loader again is not its second epoch.
            is_last = ending != "complete" and not (called or frameworks.has_length(loader))
            if is_last and not epoch:
                self._note("The loader may be endless, so only one epoch was run.")
            facts.notes = list(self._notes)
            self._emit(facts)
            if is_last:
                break
        if isinstance(loader, Loader):
            loader.close()

    def _note(self, text: str) -> None:
        self._notes[text] = None

    def _try_plain_loop(self, loader: Loader) -> None:
        try:
            iter(loader)  # This checks, and reads nothing.
        except ValueError as error:
            self._note(f"The audit read steps(). `for batch in loader` would be refused: {error}")

    def _made_again(self, make: Callable[[], object]) -> Any:
        self._note(
            "The loader can be iterated only once, so the function was called each epoch. If your "
            "script passes it the epoch, return an iterable with a set_epoch method instead."
        )
        return _checked(make())

    def _epoch(
        self, loader: object, items: Iterator[object], item: object, deadline: float
    ) -> Ending:
        limit, rows = self._plan.max_steps, 0
        for step in itertools.count():
            if item is _END:
                return "complete"
            if step == limit or (limit is None and (step == _MAX_STEPS or rows > _MAX_ROWS)):
                return "steps"
            if step and time.monotonic() > deadline:
                return "time"
            parts = self._parts(item)
            self._emit(TracedStep(self._probe.worker, parts))
            rows += sum(len(next(iter(part.values())).labels) for part in parts if part)
            if step < WATCHED_BATCHES and not isinstance(item, Step):
                with self._probe.watching(UNKNOWN_WORKER, [loader], items):
                    item = next(items, _END)
            else:
                item = next(items, _END)
        raise AssertionError

    def _parts(self, item: object) -> list[dict[str, RowDigests]]:
        if not isinstance(item, Step):
            return [self._digester.read(item)]
        return [
            self._digester.read(micro.batch, None if micro.mask.all() else micro.mask)
            for micro in item.micro_batches
            if micro.mask.any()
        ]


def _checked(loader: object) -> Any:
    is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not is_iterable or isinstance(loader, str | bytes | Mapping):
        raise TypeError(
            f"The function returned {type(loader).__name__}, which is not an iterable of batches. "
            "Return one loader."
        )
    return loader


def _join(folder: Path, rank: int, ranks: int) -> None:
    """Join the group through a file, so that no store listens. Without torch there is none."""
    try:
        dist = importlib.import_module("torch.distributed")
    except ModuleNotFoundError:
        return
    if dist.is_available():
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def _record(plan: AuditPlan, target: Target, probe: Probe, path: Path, deadline: float) -> None:
    make, probe.module = target.load(plan.workers)
    probe.worker = UNKNOWN_WORKER
    with path.open("wb", buffering=0) as file:
        recorder = Recorder(plan, target.key, probe, lambda e: file.write(pickle.dumps(e)))
        recorder.record(make, deadline)


def _users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (os.path.dirname(__file__), "<frozen ")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format())


def main(folder: Path) -> None:
    plan: AuditPlan = pickle.loads((folder / "plan").read_bytes())
    rank, pid = int(os.environ["RANK"]), os.getpid()
    stacks = os.open(folder / f"stack-{rank}", os.O_WRONLY | os.O_CREAT)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    try:
        _join(folder, rank, plan.ranks)
        probe = Probe(folder / f"generators-{rank}")
        (folder / f"ready-{rank}").touch()
        deadline = time.monotonic() + plan.timeout_s
        for number, target in enumerate(plan.targets):
            _record(plan, target, probe, folder / f"trace-{number}-{rank}", deadline)
    except BaseException as error:
        if os.getpid() != pid:
            raise
        with atomic.replacing(folder / f"error-{rank}", durable=False) as draft:
            draft.write_text(_users_traceback(error), errors="backslashreplace")
        time.sleep(_LINGER_S)  # An exit would make the other ranks fail, and hide who was first.
        os._exit(1)
    (folder / f"done-{rank}").touch()
    # An exit frees a rank that waits alone in a collective. First let the others finish theirs.
    patience = time.monotonic() + _LINGER_S
    while len(list(folder.glob("done-*"))) < plan.ranks and time.monotonic() < patience:
        time.sleep(0.02)
    with contextlib.suppress(KeyError, AssertionError, ValueError):
        sys.modules["torch.distributed"].destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
