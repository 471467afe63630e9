"""What goes from a run's folder to its mirror and back, and what must not.

A mirror belongs to one run, which is known by the first line of its journal, and has one writer.
A process becomes the writer when it first has a checkpoint to send, if the mirror is not ahead of
it. The earlier writer then stops for good.

A folder can be behind its mirror because it is stale, or because the user has deleted checkpoints
to go back. To tell which, it keeps a *mark* of the mirror's newest checkpoint at each transfer.
"""

from __future__ import annotations

import contextlib
import shutil
import time
import uuid
import warnings
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import xxhash

from samerun import _journal
from samerun._errors import ResumeError
from samerun._notices import notify
from samerun._run_folder.checkpoints import CheckpointDirectory, is_numbered, step_of
from samerun._run_folder.manifest import FILE_NAME, find_damage, parse_manifest
from samerun._run_folder.mirror.format import Header, MirrorFiles, Stored, missing_parts
from samerun._storage.atomic import link_or_copy, replacing, sync
from samerun._storage.paths import is_url
from samerun._storage.remote.folders import Folder

_SCRATCH, _MARK = ".mirror-", ".mirrored"
FIRST_CONTACT_S, _DOWNLOAD_PATIENCE_S = 5.0, 60.0

_Checkpoints = dict[str, Stored]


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


class Transfer:
    """`keep` is how many of the newest numbered checkpoints stay in the mirror."""

    def __init__(self, folder: Folder, directory: CheckpointDirectory, keep: int) -> None:
        self._path = directory.path.parent
        is_path = not is_url(folder.location)
        if is_path and Path(folder.location).resolve().is_relative_to(self._path):
            raise ValueError(
                f"The mirror {folder.location} is in the run's own folder, and would be lost with "
                "it. Pass a URL, or a path on another disk."
            )
        self.location, self.clock = folder.location, Clock()
        self._folder, self._directory, self._keep = folder, directory, keep
        self._files = MirrorFiles(folder, self.clock.note_progress)
        self._journal = self._path / _journal.FILE_NAME
        self._writer, self._is_writer = uuid.uuid4().hex, False
        self._void = set[bytes]()  # The manifests of checkpoints that are damaged or deleted.
        self._last_sent: list[str] = []
        self.is_answering = False
        """Whether the mirror has answered in the latest call of `send`."""
        self.fetched: list[str] = []
        """The numbered checkpoints that `fetch` has put into the folder, oldest first."""

    def fetch(self, own_step: int | None, start_from: Path | None) -> Iterator[bool]:
        """Fetch the mirror's newest checkpoint, if it is past the folder's newest intact one.

        The named checkpoints and the journal come with it. Yields True while the work goes on.
        """
        for path in list(self._directory.path.glob(f"{_SCRATCH}*")):  # A kill has left it.
            shutil.rmtree(path, ignore_errors=True)
        self._folder.patience_s = FIRST_CONTACT_S if own_step is None else 0.0
        try:
            if (header := self._files.header()) is None:
                self._files.put_header(header := Header(None, None))  # Tests the right to write.
            theirs = self._files.checkpoints()
        except OSError as error:
            if own_step is not None:
                return  # `send` makes the checks below, and reports the outage.
            raise OSError(
                f"The mirror {self.location} cannot be used, so there is no telling whether this "
                f"run has begun. Repair that, or remove mirror=. {error}"
            ) from None
        if _numbered(own := self._own()):
            self._require_same_run(header, theirs)
        elif start_from is not None and _numbered(theirs):
            self._refuse_parents(header, start_from.resolve())
        ahead = [n for n in _numbered(theirs) if own_step is None or step_of(n) > own_step]
        if deleted := self._deleted(own, theirs):
            notify(
                f"{deleted[-1]} was deleted from the run's folder, so the run goes back. The "
                f"mirror {self.location} follows with the next checkpoint."
            )
        if ahead := [name for name in ahead if name not in deleted]:
            self._folder.patience_s = _DOWNLOAD_PATIENCE_S
            with self._scratch() as scratch:
                yield from self._fetch(header, theirs, ahead, own_step, scratch)
        self._folder.patience_s = 0.0

    def _fetch(
        self,
        header: Header,
        theirs: _Checkpoints,
        ahead: list[str],
        own_step: int | None,
        scratch: Path,
    ) -> Iterator[bool]:
        copies: dict[str, Path] = {}
        faults: dict[str, str | None] = {}
        for name in reversed(ahead):
            faults[name] = yield from self._download(theirs[name], scratch / name, copies)
            if not faults[name]:
                self.fetched.insert(0, name)
                if theirs[name].is_finite:
                    break
        named = [name for name in theirs if self.fetched and not is_numbered(name)]
        for name in named:
            faults[name] = yield from self._download(theirs[name], scratch / name, copies)
        self._void |= {theirs[name].text for name, fault in faults.items() if fault}
        damage = "; ".join(f"in {name}, {fault}" for name, fault in faults.items() if fault)
        if not self.fetched and own_step is None:
            raise ResumeError(
                f"Every checkpoint in the mirror {self.location} is damaged ({damage}). Restore "
                "one from a backup, or pass another mirror to train from the start."
            )
        if damage:
            _warn(f"The mirror {self.location} is damaged ({damage}). That is left out.")
        if not self.fetched:
            return
        with replacing(self._journal) as draft, draft.open("wb") as file:
            for segment in self._files.get_journal():
                file.write(segment)
                yield True
        if _run_in(self._path) != header.run:
            _warn(f"The journal in the mirror {self.location} is damaged, so history is missing.")
        # The numbered ones come last, so a fetch that is cut short is made again.
        for name in [*named, *self.fetched]:
            if not faults[name]:
                self._directory.put(scratch / name, name)
        self._set_mark(theirs)
        behind = "" if own_step is None else f", which is ahead of the folder's step {own_step}"
        notify(f"continuing from {self.fetched[-1]} of the mirror {self.location}{behind}.")

    def _download(
        self, stored: Stored, draft: Path, copies: dict[str, Path]
    ) -> Generator[bool, None, str | None]:
        """Return what is wrong with a checkpoint, if anything. `copies` has files by checksum."""
        if isinstance(stored.manifest, str):
            return stored.manifest
        draft.mkdir(parents=True)
        for name, record in stored.files.items():
            if (key := record["xxh3_128"]) in copies:
                link_or_copy(copies[key], draft / name)
            elif (yield from self._files.get_file(draft / name, record)):
                copies[key] = draft / name
            else:
                return f"{name} does not match its checksum"
        (draft / FILE_NAME).write_bytes(stored.text)
        sync(draft / FILE_NAME)
        sync(draft)
        return None

    def send(self) -> bool:
        """Send the named checkpoints, the journal, and the newest numbered one that is missing.

        Returns whether the mirror lacks further checkpoints.
        """
        if not self._directory.path.is_dir():
            return False
        self.is_answering = False
        header = self._files.header()
        self.is_answering = True
        theirs, parts = self._files.checkpoints(), self._files.parts()
        with self._scratch() as scratch:
            with self._directory.changing, self.clock.stopped():
                own = {n: each for n, each in self._own().items() if each.text not in self._void}
                self._void |= {theirs[name].text for name in self._deleted(own, theirs)}
                self._require_right_to_write(header, own, theirs)
                lacking = [
                    name
                    for name in sorted(self._kept(theirs | own) & own.keys())
                    if theirs.get(name) != own[name] or _unsent(own[name], parts)
                ]
                # Named ones first: a run that resumes from a step does not save them again.
                names = [n for n in lacking if not is_numbered(n)] + _numbered(lacking)[-1:]
                for name in names:
                    self._hold(name, _unsent(own[name], parts), scratch / name)
            if not (names or self._is_writer):
                # A script that only evaluates must not displace one that trains, but it may log.
                if self._has_mark(theirs) and self._files.journal_is_start_of(self._journal):
                    self._files.put_journal(self._journal)
                return False
            if (mine := Header(_run_in(self._path), self._writer)) != header:
                self._files.put_header(mine)
                if not (header and header.run) and (self._path / _MARK).exists():
                    notify(
                        f"the mirror {self.location} is empty, though this run has been mirrored "
                        "before, so all is sent again. If its disk is not mounted, mount it."
                    )
            self._is_writer = True
            sent = [name for name in names if self._send_files(own[name], scratch / name, parts)]
        self._require_right_to_write(self._files.header(), own, theirs)
        self._files.put_journal(self._journal)
        for name in sent:
            self._files.put_manifest(name, own[name])
            theirs[name] = own[name]
        kept = {name: theirs[name] for name in self._kept(theirs)}
        self._files.prune(theirs.keys() - kept.keys(), kept.values(), parts)
        self._set_mark(kept)
        is_new, self._last_sent = names != self._last_sent, names  # A listing may lag behind.
        return is_new and len(lacking) > len(names)

    def _hold(self, name: str, files: list[str], held: Path) -> None:
        """Link to a checkpoint's files, so that they outlast its rotation."""
        held.mkdir(parents=True)
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # It is then reported as damage.
                link_or_copy(self._directory.path / name / file, held / file)

    def _send_files(self, stored: Stored, held: Path, parts: dict[str, int]) -> bool:
        """Send what the mirror lacks of a checkpoint. Return False if that is damaged."""
        records = {name: stored.files[name] for name in _unsent(stored, parts)}
        with self.clock.stopped():
            damage = find_damage(held, records)
        if damage:
            self._void.add(stored.text)
            notify(f"the checkpoint {held.name} is not sent to the mirror, since its {damage}.")
            return False
        for name, record in records.items():
            self._files.put_file(held / name, record, parts)
        return True

    def _kept(self, checkpoints: _Checkpoints) -> set[str]:
        """Name the named checkpoints, the newest numbered ones, and the last finite one."""
        sound = [n for n, each in checkpoints.items() if each.files and each.text not in self._void]
        finite = _numbered(name for name in sound if checkpoints[name].is_finite)
        named = [name for name in checkpoints if not is_numbered(name)]
        return {*named, *_numbered(sound)[-self._keep :], *finite[-1:]}

    def _require_right_to_write(
        self, header: Header | None, own: _Checkpoints, theirs: _Checkpoints
    ) -> None:
        if header is None or header.writer == self._writer:
            return
        self._require_same_run(header, theirs)
        newest = max(map(step_of, _numbered(own)), default=-1)
        is_ahead = any(step_of(name) > newest for name in _numbered(self._kept(theirs)))
        if self._is_writer or is_ahead:
            raise ResumeError(
                "Another process has written this run to it since. End one of the two, and start "
                "the other again."
            )

    def _require_same_run(self, header: Header, theirs: _Checkpoints) -> None:
        if _numbered(theirs) and header.run != _run_in(self._path) and not self._has_mark(theirs):
            raise ResumeError(
                f"The mirror {self.location} holds another run than {self._path}: their journals "
                "begin differently. Give each run a mirror of its own, or continue the mirror's "
                "run in an empty folder."
            )

    def _refuse_parents(self, header: Header, start_from: Path) -> None:
        if header.run in map(_run_in, (start_from, start_from.parent.parent)):
            raise ResumeError(
                f"The mirror {self.location} holds the run of start_from={start_from}, so this "
                "branch would continue and overwrite its parent. Give it a mirror of its own."
            )

    def _deleted(self, own: _Checkpoints, theirs: _Checkpoints) -> list[str]:
        """Name the mirror's checkpoints that the user has gone back from, oldest first."""
        if not (_numbered(own) and self._has_mark(theirs)):
            return []
        newest = step_of(self._directory.paths()[-1])  # damaged or not
        return [name for name in _numbered(theirs) if step_of(name) > newest]

    def _set_mark(self, theirs: _Checkpoints) -> None:
        with replacing(self._path / _MARK, durable=False) as draft:
            draft.write_bytes(self._mark(theirs))

    def _has_mark(self, theirs: _Checkpoints) -> bool:
        return (path := self._path / _MARK).exists() and path.read_bytes() == self._mark(theirs)

    def _mark(self, theirs: _Checkpoints) -> bytes:
        newest = [xxhash.xxh3_128_hexdigest(theirs[n].text) for n in _numbered(theirs)[-1:]]
        return f"{_run_in(self._path)} {''.join(newest)}".encode()

    def _own(self) -> _Checkpoints:
        found = {}
        for name in [*self._directory.named(), *(path.name for path in self._directory.paths())]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                text = (self._directory.path / name / FILE_NAME).read_bytes()
                found[name] = Stored(text, parse_manifest(text, self._directory.path / name))
        return found

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        try:
            yield (path := self._directory.path / f"{_SCRATCH}{self._writer}")
        finally:
            shutil.rmtree(path, ignore_errors=True)


def _numbered(names: Iterable[str]) -> list[str]:
    """Return the numbered ones among the names, oldest first."""
    return sorted(filter(is_numbered, names), key=step_of)


def _run_in(folder: Path) -> str | None:
    with contextlib.suppress(OSError), (folder / _journal.FILE_NAME).open("rb") as journal:
        return xxhash.xxh3_128_hexdigest(journal.readline())
    return None


def _unsent(stored: Stored, parts: dict[str, int]) -> list[str]:
    return [name for name, record in stored.files.items() if missing_parts(record, parts)]


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
