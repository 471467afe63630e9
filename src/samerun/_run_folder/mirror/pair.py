"""A run's folder and its mirror, and how to tell whether they belong together.

A mirror belongs to one run, which is known by the first line of its journal.

A folder can be behind its mirror because it is stale, or because the user has deleted checkpoints
to go back. To tell which, it keeps a *mark* of the mirror's newest checkpoint at each transfer.
"""

from __future__ import annotations

import contextlib
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import xxhash

from samerun import _journal
from samerun._errors import ResumeError
from samerun._run_folder.checkpoints import CheckpointDirectory, is_numbered, step_of
from samerun._run_folder.manifest import FILE_NAME, parse_manifest
from samerun._run_folder.mirror.format import Checkpoints, Header, MirrorFiles, Stored
from samerun._storage.atomic import replacing
from samerun._storage.paths import is_url
from samerun._storage.remote.folders import Folder

SCRATCH_PREFIX = ".mirror-"


class Clock:
    """Tells how long nothing has arrived, not counting the time of work on the local disk."""

    def __init__(self) -> None:
        self._since, self._is_stopped = time.monotonic(), False

    def note_progress(self) -> None:
        self._since = time.monotonic()

    def stalled_s(self) -> float:
        return 0.0 if self._is_stopped else time.monotonic() - self._since

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        start, self._is_stopped = time.monotonic(), True
        try:
            yield
        finally:
            self._since += time.monotonic() - start
            self._is_stopped = False


class Pair:
    """In the methods, `own` are the folder's checkpoints and `theirs` the mirror's."""

    def __init__(self, remote: Folder, directory: CheckpointDirectory) -> None:
        self.path, self.location = directory.path.parent, remote.location
        if not is_url(self.location) and Path(self.location).resolve().is_relative_to(self.path):
            raise ValueError(
                f"The mirror {self.location} is in the run's own folder, and would be lost with "
                "it. Pass a URL, or a path on another disk."
            )
        self.remote, self.directory, self.clock = remote, directory, Clock()
        self.files = MirrorFiles(remote, self.clock.note_progress)
        self.journal, self.mark = self.path / _journal.FILE_NAME, self.path / ".mirrored"
        self.void = set[bytes]()
        """The manifests of checkpoints that are damaged, or that the user has deleted."""

    def own(self) -> Checkpoints:
        found, directory = {}, self.directory
        for name in [*directory.named(), *(path.name for path in directory.paths())]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                text = (directory.path / name / FILE_NAME).read_bytes()
                found[name] = Stored(text, parse_manifest(text, directory.path / name))
        return found

    def require_same_run(self, header: Header, theirs: Checkpoints) -> None:
        if numbered(theirs) and header.run != run_in(self.path) and not self.has_mark(theirs):
            raise ResumeError(
                f"The mirror {self.location} holds another run than {self.path}: their journals "
                "begin differently. Give each run a mirror of its own, or continue the mirror's "
                "run in an empty folder."
            )

    def deleted(self, own: Checkpoints, theirs: Checkpoints) -> list[str]:
        """Name the mirror's checkpoints that the user has gone back from, oldest first."""
        if not (numbered(own) and self.has_mark(theirs)):
            return []
        newest = step_of(self.directory.paths()[-1])  # damaged or not
        return [name for name in numbered(theirs) if step_of(name) > newest]

    def set_mark(self, theirs: Checkpoints) -> None:
        with replacing(self.mark, durable=False) as draft:
            draft.write_bytes(self._mark_of(theirs))

    def has_mark(self, theirs: Checkpoints) -> bool:
        return self.mark.exists() and self.mark.read_bytes() == self._mark_of(theirs)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yield a hidden path beside the checkpoints, and then delete what is there."""
        path = self.directory.path / f"{SCRATCH_PREFIX}{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def _mark_of(self, theirs: Checkpoints) -> bytes:
        names = numbered(theirs)
        newest = xxhash.xxh3_128_hexdigest(theirs[names[-1]].text) if names else ""
        return f"{run_in(self.path)} {newest}".encode()


def numbered(names: Iterable[str]) -> list[str]:
    """Return the numbered ones among the names, oldest first."""
    return sorted(filter(is_numbered, names), key=step_of)


def run_in(folder: Path) -> str | None:
    """Return what tells the folder's run from others, if it has a journal."""
    with contextlib.suppress(OSError), (folder / _journal.FILE_NAME).open("rb") as journal:
        return xxhash.xxh3_128_hexdigest(journal.readline())
    return None
