"""A run's folder: its lock, its checkpoints and its journal. Rank 0 is in charge of it."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
import warnings
from collections import deque
from pathlib import Path
from typing import Any

from samerun._errors import ResumeError, show
from samerun._journal import Event, Journal, read
from samerun._loader.loader import Loader
from samerun._loader.resuming import OnChange
from samerun._run_folder import checkpoints
from samerun._run_folder.lock import FolderLock
from samerun._run_folder.replay import Replay
from samerun._storage.paths import local_path, url_in
from samerun.torch._checkpoints import conditions as _conditions
from samerun.torch._comm.communicator import Communicator

_VISIBLE_WITHIN_S = 5.0
_DRIFT = "drift between ranks"


def checked_path(folder: Any) -> Path:
    """Return an absolute path without looking it up, since NFS would remember a failure."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"The run's folder is {show(folder)}. Pass a path, like 'runs/gpt'.")
    if (url := url_in(folder)) and not url.startswith("file://"):
        raise ValueError(f"The run's folder is the URL {url}. Pass a path that all ranks share.")
    return local_path(folder, "The run's folder").expanduser().absolute()


def made(comm: Communicator, path: Path) -> Path:
    """Have rank 0 make the folder, and return this rank's path to it, with links resolved."""

    def make() -> None:
        try:
            path.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            message = f"The run's folder {path} is a file. Pass a folder, new or of this run."
            raise ValueError(message) from None
        except OSError as error:
            raise _unusable(path, error) from error

    comm.on_first("Run()", make)
    # NFS remembers for up to a minute that a name was missing. Making it asks the server again.
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    return path.resolve()


def _unusable(path: Path, error: OSError) -> OSError:
    message = f"Cannot use {path} as the run's folder: {error.strerror}."
    return OSError(error.errno, f"{message} Pass one that can be written.")


def require_shared(comm: Communicator, path: Path) -> None:
    """Refuse a folder that some rank cannot see: after a restart, any of them may be rank 0."""
    if comm.size == 1:
        return

    def mark() -> tuple[Path, str]:
        (path / (name := f".shared-{uuid.uuid4().hex}")).touch()
        return path, name

    first_path, name = comm.on_first("Run()", mark)

    def look() -> None:
        deadline = time.monotonic() + _VISIBLE_WITHIN_S
        while not (path / name).exists():
            if time.monotonic() > deadline:
                raise ValueError(
                    f"The ranks disagree on the run's folder: {path} on rank {comm.rank} is not "
                    f"the {first_path} of rank 0. Pass one folder, on a shared file system."
                )
            time.sleep(0.1)

    try:
        comm.on_all("Run()", look)
    finally:
        if comm.rank == 0:
            (path / name).unlink(missing_ok=True)


class RunFolder:
    """Rank 0's view of the folder. It is locked from `open` to `leave`, and again from `enter`."""

    def __init__(
        self, path: Path, keep: int, conditions: dict[str, Any], on_change: OnChange
    ) -> None:
        self.path, self.journal = path, Journal(path)
        self.shelf, self._lock = checkpoints.Shelf(path, keep), FolderLock(path)
        self.conditions, self._on_change = conditions, on_change
        self._data_changes: list[str] = []
        self._changed: dict[str, list[Any]] = {}
        self._damaged: dict[str, str] = {}
        self._has_started = False
        self._saved_in_loop: dict[str, Any] | None = None  # the checkpoint's, if it has them
        self._is_compiled: bool | None = None
        self.replay = Replay()
        self._left_as: object = None

    def open(self) -> None:
        try:
            self._lock.acquire()
        except OSError as error:
            raise _unusable(self.path, error) from error
        self._left_as = self._contents()

    def resume(self, found: checkpoints.Found | None, loader: Loader) -> dict[str, Any] | None:
        """Move the loader to the checkpoint that was found, and return its state there."""
        if found is None:
            self._warn_of_lost_checkpoints()
            return None
        try:
            self._data_changes = loader._load(found.manifest["loader"], self._on_change)
        except ResumeError as error:
            raise ResumeError(f"Cannot continue from {found.path}. {error}") from None
        self._damaged = found.damaged
        self._changed = _conditions.changes(found.manifest["conditions"], self.conditions)
        self._saved_in_loop = found.manifest.get("conditions_in_loop")
        return loader.state_dict()

    def conditions_in_loop(self) -> dict[str, Any]:
        """Return the conditions that a script can set after `Run(...)` too, as they are now."""
        saved = self._saved_in_loop or {}
        compiled = saved.get("compiled") if self._is_compiled is None else self._is_compiled
        return _conditions.switches() | ({} if compiled is None else {"compiled": compiled})

    def check_first_step(self, is_compiled: bool | None) -> None:
        """Warn of conditions that differ from the checkpoint's, and did not yet at `Run(...)`."""
        if self._is_compiled is not None:
            return
        self._is_compiled = bool(is_compiled or self.conditions["compiled"])
        changed = _conditions.changes(self._saved_in_loop or {}, self.conditions_in_loop())
        if late := {name: pair for name, pair in changed.items() if name not in self._changed}:
            self.replay = Replay()
            _warn_of_conditions("its checkpoint", late)

    def enter(self, step: int, until: int | None, world_size: int) -> None:
        """Begin to train at `step`."""
        self._lock.acquire()
        if self._contents() != self._left_as:
            self._lock.release()
            raise RuntimeError(
                f"Another run has written to {self.path} since this one last did. Make a new Run "
                "to continue from there, or give each run its own folder."
            )
        self._lock.is_training = True
        if (dropped := self.journal.rewind(step)) and self._ended_in_drift():
            dropped = []  # Those steps were wrong, and should come out otherwise.
        if self._has_started:
            self.journal.event("continue", at_step=step, until=until)
            return
        facts = {"world_size": world_size, "conditions": self.conditions, "changed": self._changed}
        self.journal.event("start", at_step=step, until=until, **facts)
        self._has_started = True
        if self._saved_in_loop is not None and not (self._changed or self._data_changes):
            self.replay = Replay(dropped)
        if self._data_changes:
            reason = "; ".join(self._data_changes)
            self.journal.event("change", at_step=step, on_change=self._on_change, reason=reason)
        for name in self._damaged:
            self.shelf.set_aside(name)
        if self._damaged:
            self.journal.event("fallback", at_step=step, skipped=list(self._damaged))

    def note_drift(self, step: int) -> None:
        self.journal.event("stop", at_step=step, reason=_DRIFT)

    def _ended_in_drift(self) -> bool:
        with contextlib.suppress(ValueError):  # A damaged line does not stop a run.
            [last] = deque(read(self.journal.path), maxlen=1)
            return isinstance(last, Event) and last.fields.get("reason") == _DRIFT
        return False

    def leave(self) -> None:
        self.journal.close()
        if self._lock.is_training:
            self._left_as = self._contents()
        self._lock.release()

    def _contents(self) -> object:
        """Return a value that any other run's training would change."""
        try:
            return self.journal.path.stat().st_size
        except FileNotFoundError:
            return None

    def _warn_of_lost_checkpoints(self) -> None:
        steps = []
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in read(self.journal.path):
                if isinstance(entry, Event) and entry.name == "checkpoint":
                    steps.append(entry.at_step)
        if steps:
            warnings.warn(
                f"The journal in {self.path} tells of a checkpoint at step {steps[-1]}, but the "
                "folder has none, so the run starts over. To continue instead, put them back.",
                stacklevel=1,
            )

    def warn_of_resuming(self, found: checkpoints.Found) -> None:
        path = found.path
        if name := found.manifest.get("not_finite"):
            warnings.warn(
                f"The run continues from {path}, which is not finite: {name} holds NaN or "
                f"infinity. {self.way_back()}",
                stacklevel=1,
            )
        if self._damaged:
            warnings.warn(
                f"A checkpoint is corrupt or torn ({checkpoints.describe(self._damaged)}). The run "
                f"falls back to {path} and computes the steps after it again.",
                stacklevel=1,
            )
        if self._changed:
            _warn_of_conditions(str(path), self._changed)

    def way_back(self) -> str:
        """Tell the user how to go back to before the weights stopped being finite."""
        if (finite := self.shelf.newest_finite()) is None:
            return "No checkpoint is finite: remove the cause, and start over in another folder."
        return (
            f"The last finite checkpoint, {finite}, is kept. To go back to it, remove the cause "
            "and delete the later ones."
        )


def _warn_of_conditions(checkpoint: str, changed: dict[str, list[Any]]) -> None:
    named = [f"{name} was {old} and is {new}" for name, (old, new) in changed.items()]
    warnings.warn(
        f"The run continues from {checkpoint} under other conditions: {'; '.join(named)}. It sees "
        "the same samples, but its weights may not have an unbroken run's bits.",
        stacklevel=1,
    )
