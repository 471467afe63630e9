"""The program of each rank: `python -m samerun._audit.recording.rank FOLDER`.

It joins the process group, calls the user's function, and writes down what two epochs yield.
It seeds nothing: a launch must be as random as the user's own would be.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from samerun._audit.recording.launch import AuditPlan, Target
from samerun._audit.recording.probe import WATCHED_BATCHES, Probe, facts_of, set_epoch
from samerun._audit.recording.rows import BatchDigester
from samerun._audit.trace import UNKNOWN_WORKER, Ending, EpochEnd, Event, RankEpoch, TracedStep
from samerun._loader.loader import Loader
from samerun._loader.step import Step
from samerun._storage import atomic

_MAX_STEPS, _MAX_ROWS = 250_000, 1_000_000  # of a rank's epoch, unless max_steps is given
_TIME_SHARES = (0.45, 0.9)  # when each epoch is cut short, as parts of the time that is left
_LINGER_S = 2
_END = object()


class Recorder:
    """Runs one target's loader for two epochs, and writes the trace events to a file."""

    def __init__(self, plan: AuditPlan, target: Target, probe: Probe, file: BinaryIO) -> None:
        self._make, probe.module = target.load(plan.workers)
        probe.worker = UNKNOWN_WORKER
        self._max_steps, self._probe, self._file = plan.max_steps, probe, file
        self._digester = BatchDigester(target.key)
        self._notes: list[str] = []

    def record(self, deadline: float) -> None:
        loader, note = _checked(self._make()), self._notes.append
        if isinstance(loader, Loader):
            try:
                iter(loader)  # `iter` checks the loader's options, and reads nothing.
            except ValueError as error:
                note(f"The audit read steps(). `for batch in loader` would be refused: {error}")
        self._probe.take_uses()
        start = time.monotonic()
        for epoch, share in enumerate(_TIME_SHARES):
            if epoch and isinstance(loader, Iterator):
                loader = self._made_again()
            called = set_epoch(loader, epoch)
            if called and isinstance(loader, Loader):
                note("The audit called set_epoch on the loader, which does not need it.")
            elif called:
                note(
                    f"The audit called set_epoch on {' and '.join(called)} before each epoch. "
                    "Your training loop must do so too."
                )
            self._probe.indices.clear()
            self._emit(RankEpoch())
            items = loader.steps() if isinstance(loader, Loader) else iter(loader)
            first = next(items, _END)
            if first is _END and epoch:
                loader = self._made_again()  # The old loader wraps a spent iterator.
                set_epoch(loader, epoch)
                items = iter(loader)
                first = next(items, _END)
            ending = self._epoch(loader, items, first, start + share * (deadline - start))
            self._emit(EpochEnd(ending, self._probe.take_uses()))
            facts = facts_of(loader, self._probe.indices)
            del items
            # A loader that was cut short may be endless, and would then only start again.
            is_last = ending != "complete" and not (called or _has_length(loader))
            if is_last and not epoch:
                note("The loader may be endless, so only one epoch was run.")
            facts.notes = self._notes
            self._emit(facts)
            if is_last:
                break
        if isinstance(loader, Loader):
            loader.close()

    def _emit(self, event: Event) -> None:
        self._file.write(pickle.dumps(event))

    def _made_again(self) -> Any:
        self._notes.append(
            "The loader can be iterated only once, so the function was called each epoch. If your "
            "script passes it the epoch, return an iterable with a set_epoch method instead."
        )
        return _checked(self._make())

    def _epoch(self, loader: object, items: Iterator[Any], item: Any, deadline: float) -> Ending:
        """Write down `item` and the rest of `items`, and return how the epoch ended."""
        limit, step, rows = self._max_steps, 0, 0
        while item is not _END:
            if step == limit or (limit is None and (step == _MAX_STEPS or rows > _MAX_ROWS)):
                return "steps"
            if step and time.monotonic() > deadline:
                return "time"
            batches = self._digester.read(item)
            self._emit(TracedStep(self._probe.worker, batches))
            rows += sum(len(next(iter(batch.values())).labels) for batch in batches)
            if step < WATCHED_BATCHES and not isinstance(item, Step):
                with self._probe.watching(UNKNOWN_WORKER, [loader], items):
                    item = next(items, _END)
            else:
                item = next(items, _END)
            step += 1
        return "complete"


def _has_length(loader: Any) -> bool:
    try:
        len(loader)
    except (TypeError, NotImplementedError):
        return False
    return True


def _checked(loader: object) -> Any:
    is_iterable = isinstance(loader, Iterable) or hasattr(loader, "__getitem__")
    if not is_iterable or isinstance(loader, str | bytes | Mapping):
        raise TypeError(
            f"The function returned {type(loader).__name__}, which is not an iterable of batches. "
            "Return one loader."
        )
    return loader


def _join(folder: Path, rank: int, ranks: int) -> None:
    """If torch is installed, join a process group. A FileStore listens on no port."""
    try:
        dist = importlib.import_module("torch.distributed")
    except ModuleNotFoundError:
        return
    if dist.is_available():
        store = dist.FileStore(str(folder / "store"), ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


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
            with (folder / f"trace-{number}-{rank}").open("wb", buffering=0) as file:
                Recorder(plan, target, probe, file).record(deadline)
    except BaseException as error:
        if os.getpid() != pid:
            raise
        report = traceback.TracebackException.from_exception(error)
        ours = (os.path.dirname(__file__), "<frozen ")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
        with atomic.replacing(folder / f"error-{rank}", durable=False) as draft:
            draft.write_text("".join(report.format()), errors="backslashreplace")
        time.sleep(_LINGER_S)  # An exit would make the other ranks fail, and hide who was first.
        os._exit(1)
    (folder / f"done-{rank}").touch()
    # Exit, so that a peer stuck in a collective gets an error, but first give peers time to finish.
    patience = time.monotonic() + _LINGER_S
    while len(list(folder.glob("done-*"))) < plan.ranks and time.monotonic() < patience:
        time.sleep(0.02)
    with contextlib.suppress(KeyError, AssertionError, ValueError):
        sys.modules["torch.distributed"].destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv.pop()))
