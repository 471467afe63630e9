"""A run's folder as a whole: its lock, its checkpoint directory and its journal.

Only rank 0 writes. It holds the lock from `open` until the first loop over the steps ends, and
again during each later loop. Between two loops another run may use the folder, and the next loop is
then refused.

After a kill, the journal is ahead of the newest checkpoint, and the resumed run *replays* the steps
in between. If a replayed step differs from its journal line, some state was not saved or some
kernel is not deterministic, so the first difference gets a warning.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from samerun._errors import show
from samerun._journal import EventFields, Journal, StepLine, read_batches
from samerun._run_folder.arguments import published
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.lock import FolderLock
from samerun._run_folder.mirror.uploader import Uploader
from samerun._storage.paths import local_path, url_in

DRIFT = "drift between ranks"
"""The reason in a "stop" event when the ranks' models differed. A replay is then not compared."""


class RunStart(NamedTuple):
    fields: EventFields
    """What the "start" event says of the ranks and the conditions."""
    on_change: str
    data_changes: Sequence[str] = ()
    """A phrase for each change of the data that `on_change` has accepted."""
    damaged: Sequence[str] = ()
    """The names of the newer checkpoints that were passed over."""
    is_exact: bool = False
    """Whether replayed steps are known to have the data and the conditions that they had before."""

    @property
    def is_new_branch(self) -> bool:
        """Whether the state is the parent's, as the run has no checkpoint of its own yet."""
        return "start_from" in self.fields


def checked_path(folder: object) -> Path:
    """Return an absolute path without touching the disk, since NFS caches a failed look-up."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"The run's folder is {show(folder)}. Pass a path, like 'runs/gpt'.")
    if (url := url_in(folder)) and not url.startswith("file://"):
        raise ValueError(f"The run's folder is the URL {url}. Pass a path that all ranks share.")
    return local_path(folder, "The run's folder").expanduser().absolute()


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except FileExistsError:
        message = f"The run's folder {path} is a file. Pass a folder, new or of this run."
        raise ValueError(message) from None
    except OSError as error:
        raise _unusable(path, error) from error


class RunFolder:
    """A run's lock, journal and checkpoints. The constructor does not touch the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FolderLock(path)
        self.journal = Journal(path, self._lock.require_held)
        self.checkpoints = CheckpointDirectory(path)
        self.mirror: Uploader | None = None
        self.start: RunStart | None = None
        """What the run's first loop writes into the journal. None once it has been written."""
        self.to_replay: deque[StepLine] = deque()
        """The old journal lines of the steps to replay. Clear it if the steps should differ."""
        self._known_journal_size: int | None = None  # Changes if another run trains here.
        self._may_end_torn = True  # until the journal's first rewind
        self._deferred_error: Exception | None = None

    def open(self) -> None:
        """Lock the folder, in order to resume from it."""
        try:
            self._lock.acquire()
            self.checkpoints.recover()
        except OSError as error:
            raise _unusable(self.path, error) from error
        self._known_journal_size = self._journal_size()

    def set_journal_aside(self, name: str) -> None:
        """Give the journal of an earlier run another name. Call this after `open`."""
        with contextlib.suppress(FileNotFoundError):
            self.journal.path.replace(self.path / name)
        self._known_journal_size = None

    def lock_to_write(self) -> None:
        """Lock the folder, unless another run has trained in it since this one last held it."""
        self._lock.acquire()
        if self._journal_size() != self._known_journal_size:
            self._lock.release()
            raise RuntimeError(
                f"Another run has written to {self.path} since this one last did. Make a new Run "
                "to continue from there, or give each run its own folder."
            )
        self._lock.is_training = True

    def begin_loop(self, step: int, until: int | None) -> None:
        """Lock the folder for training, and drop the journal's steps from `step` on."""
        self.lock_to_write()
        start = self.start
        # Any steps in a new branch's journal are those of another run, which left no checkpoint.
        dropped = self.journal.rewind(0 if start and start.is_new_branch else step)
        self._may_end_torn = False
        loop: EventFields = {"at_step": step, "until": until}
        if start is None:
            self.journal.event("continue", **loop)
            return
        # After NaN or drift, the user resumes to get other results, so do not compare the replay.
        is_finite = all(math.isfinite(line.loss) for line in dropped)
        if dropped and start.is_exact and is_finite and not self._ends_in_drift():
            self.to_replay = deque(dropped)
        self.journal.event("start", **(loop | start.fields | published(sys.argv)))
        self.start = None
        if start.data_changes:
            reason = "; ".join(start.data_changes)
            self.journal.event("change", at_step=step, on_change=start.on_change, reason=reason)
        if start.damaged:
            for name in start.damaged:
                self.checkpoints.set_aside(name)
            self.journal.event("fallback", at_step=step, skipped=list(start.damaged))
            self.checkpoints.report_damaged_names()

    @contextlib.contextmanager
    def between_loops(self) -> Iterator[Journal]:
        """Lock the folder, and yield the journal to append to."""
        self.lock_to_write()
        try:
            if self._may_end_torn:
                self.journal.rewind(sys.maxsize)
                self._may_end_torn = False
            yield self.journal
        finally:
            self.release()
        if self.mirror is not None:
            self.mirror.wake()

    def release(self) -> None:
        self.journal.close()
        if self._lock.is_training:
            self._known_journal_size = self._journal_size()
        self._lock.release()

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[Journal]:
        """Yield the journal, and keep a failure to write it for `raise_deferred_error`.

        Raising in the middle of a step would leave the other ranks waiting for rank 0.
        """
        try:
            yield self.journal
        except OSError as error:
            self._deferred_error = self.checkpoints.write_error(self.journal.path, error)
        except RuntimeError as error:  # Another run has taken the folder over.
            self._deferred_error = error

    def raise_deferred_error(self) -> None:
        error, self._deferred_error = self._deferred_error, None
        if error is not None:
            raise error

    def check_replay(self, now: StepLine) -> None:
        """Compare a new step line with the next one of `to_replay`."""
        if not self.to_replay:
            return
        then = self.to_replay.popleft()
        if (then.data, then.loss, then.gradient) == (now.data, now.loss, now.gradient):
            return
        self.to_replay.clear()
        if (then.step, then.samples) != (now.step, now.samples):  # as after a change of skip_steps
            return
        if then.data != now.data:
            what, cause = "batch", "a file has changed, or a transform has a generator of its own"
        else:
            what = "loss" if then.loss != now.loss else "gradient"
            cause = (
                "some state is not in the checkpoint, such as a counter or a generator of your "
                "own: pass it in extras, or derive it from step.number. Or a kernel does not "
                "repeat its results"
            )
        warnings.warn(
            f"Step {now.step} has another {what} than it had before the restart, so this run no "
            f"longer has an unbroken run's bits. Unless you have changed the script, {cause}.",
            stacklevel=1,
        )

    def warn_of_lost_checkpoints(self) -> None:
        """Warn if the journal records a checkpoint. Call this when the folder has none."""
        step = None
        with contextlib.suppress(FileNotFoundError, ValueError):
            for batch in read_batches(self.journal.path):
                for event in batch.events.values():
                    step = event.at_step if event.name == "checkpoint" else step
        if step is not None:
            warnings.warn(
                f"The journal in {self.path} tells of a checkpoint at step {step}, but the "
                "folder has none, so the run starts over. To continue instead, put them back.",
                stacklevel=1,
            )

    def _ends_in_drift(self) -> bool:
        reason = None
        with contextlib.suppress(ValueError):  # A damaged line does not stop a run.
            for batch in read_batches(self.journal.path):
                if lines := [*batch.steps["line"][-1:], *batch.events]:
                    last = batch.events.get(max(lines))
                    reason = last and last.fields.get("reason")
            return reason == DRIFT
        return False

    def _journal_size(self) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return self.journal.path.stat().st_size
        return None


def _unusable(path: Path, error: OSError) -> OSError:
    message = f"Cannot use {path} as the run's folder: {error.strerror}."
    return OSError(error.errno, f"{message} Pass one that can be written.")
