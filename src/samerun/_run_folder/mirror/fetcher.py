"""Fetching a mirror's newest checkpoint at a run's start, with the named ones and the journal.

The work is a generator that yields True often, so that the other ranks can hear from rank 0.
"""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path

from samerun._errors import ResumeError
from samerun._notices import notify
from samerun._run_folder.checkpoints import is_numbered, step_of
from samerun._run_folder.manifest import FILE_NAME
from samerun._run_folder.mirror.format import Checkpoints, Header, Stored
from samerun._run_folder.mirror.pair import SCRATCH_PREFIX, Pair, numbered, run_in
from samerun._storage.atomic import link_or_copy, replacing, sync

FIRST_CONTACT_S, _DOWNLOAD_PATIENCE_S = 5.0, 60.0


class Fetcher:
    """`own_step` is that of the folder's newest intact checkpoint, if it has one."""

    def __init__(self, pair: Pair, own_step: int | None) -> None:
        self._pair, self._own_step = pair, own_step
        self._downloaded: dict[str, Path] = {}  # Files, by checksum.
        self.has_fetched = False

    def fetch(self, start_from: Path | None) -> Iterator[bool]:
        """Fetch the mirror's newest checkpoint, if it is past `own_step`."""
        pair, own_step = self._pair, self._own_step
        for path in list(pair.directory.path.glob(f"{SCRATCH_PREFIX}*")):  # A kill has left it.
            shutil.rmtree(path, ignore_errors=True)
        pair.remote.patience_s = FIRST_CONTACT_S if own_step is None else 0.0
        try:
            if (header := pair.files.header()) is None:
                header = Header(None, None)
                pair.files.put_header(header)  # Tests the right to write.
            theirs = pair.files.checkpoints()
        except OSError as error:
            if own_step is not None:
                return  # The sender makes the checks below, and reports the outage.
            raise OSError(
                f"The mirror {pair.location} cannot be used, so there is no telling whether this "
                f"run has begun. Repair that, or remove mirror=. {error}"
            ) from None
        if numbered(own := pair.own()):
            pair.require_same_run(header, theirs)
        elif start_from is not None and numbered(theirs):
            self._refuse_parents_mirror(header, start_from.resolve())
        if deleted := pair.deleted(own, theirs):
            notify(
                f"{deleted[-1]} was deleted from the run's folder, so the run goes back. The "
                f"mirror {pair.location} follows with the next checkpoint."
            )
        ahead = [n for n in numbered(theirs) if own_step is None or step_of(n) > own_step]
        if ahead := [name for name in ahead if name not in deleted]:
            pair.remote.patience_s = _DOWNLOAD_PATIENCE_S
            with pair.scratch() as scratch:
                if intact := (yield from self._download_newest(theirs, ahead, scratch)):
                    yield from self._download_journal(header)
                    self._publish(theirs, intact, scratch)
        pair.remote.patience_s = 0.0

    def _refuse_parents_mirror(self, header: Header, start_from: Path) -> None:
        if header.run in map(run_in, (start_from, start_from.parent.parent)):
            raise ResumeError(
                f"The mirror {self._pair.location} holds the run of start_from={start_from}, so "
                "this branch would continue and overwrite its parent. Give it a mirror of its own."
            )

    def _download_newest(
        self, theirs: Checkpoints, ahead: list[str], scratch: Path
    ) -> Generator[bool, None, list[str]]:
        """Download `ahead` back to a finite one, and the named ones. Return the intact ones."""
        faults: dict[str, str | None] = {}
        for name in reversed(ahead):
            faults[name] = yield from self._download(theirs[name], scratch / name)
            if not faults[name] and theirs[name].is_finite:
                break
        if not all(faults.values()):  # Without a step to resume from, names are of no use.
            for name in theirs:
                if not is_numbered(name):
                    faults[name] = yield from self._download(theirs[name], scratch / name)
        intact = [name for name, fault in faults.items() if not fault]
        self._pair.void |= {theirs[name].text for name, fault in faults.items() if fault}
        damage = "; ".join(f"in {name}, {fault}" for name, fault in faults.items() if fault)
        if not intact and self._own_step is None:
            raise ResumeError(
                f"Every checkpoint in the mirror {self._pair.location} is damaged ({damage}). "
                "Restore one from a backup, or pass another mirror to train from the start."
            )
        if damage:
            message = f"The mirror {self._pair.location} is damaged ({damage}). That is left out."
            warnings.warn(message, stacklevel=1)
        return intact

    def _download(self, stored: Stored, draft: Path) -> Generator[bool, None, str | None]:
        """Return what is wrong with a checkpoint, if anything."""
        if isinstance(stored.manifest, str):
            return stored.manifest
        draft.mkdir(parents=True)
        for name, record in stored.files.items():
            if (checksum := record["xxh3_128"]) in self._downloaded:
                link_or_copy(self._downloaded[checksum], draft / name)
            elif (yield from self._pair.files.get_file(draft / name, record)):
                self._downloaded[checksum] = draft / name
            else:
                return f"{name} does not match its checksum"
        (draft / FILE_NAME).write_bytes(stored.text)
        sync(draft / FILE_NAME)
        sync(draft)
        return None

    def _download_journal(self, header: Header) -> Iterator[bool]:
        pair = self._pair
        with replacing(pair.journal) as draft, draft.open("wb") as file:
            for segment in pair.files.get_journal():
                file.write(segment)
                yield True
        if run_in(pair.path) != header.run:
            warnings.warn(
                f"The journal in the mirror {pair.location} is damaged, so history is missing.",
                stacklevel=1,
            )

    def _publish(self, theirs: Checkpoints, names: list[str], scratch: Path) -> None:
        pair, own_step, steps = self._pair, self._own_step, numbered(names)
        # The numbered ones come last, so a fetch that is cut short is made again.
        for name in [name for name in names if name not in steps] + steps:
            pair.directory.put(scratch / name, name)
        pair.set_mark(theirs)
        self.has_fetched = True
        behind = "" if own_step is None else f", which is ahead of the folder's step {own_step}"
        notify(f"continuing from {steps[-1]} of the mirror {pair.location}{behind}.")
