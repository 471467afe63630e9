"""A run's folder as a whole: its journal, its checkpoint directory and its lock.

One process, rank 0 of the run, holds the lock: from `open` until the first loop over the steps
ends, and again during each later loop. Between two loops another run may use the folder, and the
next loop is then refused.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from samerun._errors import show
from samerun._journal import Event, Journal, read
from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.lock import FolderLock
from samerun._storage.paths import local_path, url_in


def checked_path(folder: object) -> Path:
    """Return an absolute path without looking it up, since NFS would remember a failure."""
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
    """Making one touches nothing on the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal, self.checkpoints = Journal(path), CheckpointDirectory(path)
        self._lock = FolderLock(path)
        self._known_journal_size: int | None = None  # Any other run's training would change it.

    def open(self) -> None:
        """Lock the folder, in order to resume from it."""
        try:
            self._lock.acquire()
        except OSError as error:
            raise _unusable(self.path, error) from error
        self._known_journal_size = self._journal_size()

    def begin_training(self) -> None:
        """Lock the folder in order to write to it, unless another run has trained here since."""
        self._lock.acquire()
        if self._journal_size() != self._known_journal_size:
            self._lock.release()
            raise RuntimeError(
                f"Another run has written to {self.path} since this one last did. Make a new Run "
                "to continue from there, or give each run its own folder."
            )
        self._lock.is_training = True

    def release(self) -> None:
        self.journal.close()
        if self._lock.is_training:
            self._known_journal_size = self._journal_size()
        self._lock.release()

    def last_journaled_checkpoint(self) -> int | None:
        """Return the step of the last checkpoint that the journal names before any damage."""
        step = None
        with contextlib.suppress(FileNotFoundError, ValueError):
            for entry in read(self.journal.path):
                if isinstance(entry, Event) and entry.name == "checkpoint":
                    step = entry.at_step
        return step

    def _journal_size(self) -> int | None:
        try:
            return self.journal.path.stat().st_size
        except FileNotFoundError:
            return None


def _unusable(path: Path, error: OSError) -> OSError:
    message = f"Cannot use {path} as the run's folder: {error.strerror}."
    return OSError(error.errno, f"{message} Pass one that can be written.")
