"""One pass that brings a mirror up to date with a run's folder.

A mirror has one writer. A process becomes the writer when it first has a checkpoint to send, if the
mirror is not ahead of it. The earlier writer then stops for good.
"""

from __future__ import annotations

import contextlib
import uuid
from pathlib import Path

from samerun._errors import ResumeError
from samerun._notices import notify
from samerun._run_folder.checkpoints import is_numbered, step_of
from samerun._run_folder.manifest import find_damage
from samerun._run_folder.mirror.format import Checkpoints, Header, Stored
from samerun._run_folder.mirror.pair import Pair, numbered, run_in
from samerun._storage.atomic import link_or_copy


class Sender:
    """`keep` is how many of the newest numbered checkpoints stay in the mirror."""

    def __init__(self, pair: Pair, keep: int) -> None:
        self._pair, self._keep = pair, keep
        self._writer, self._is_writer = uuid.uuid4().hex, False
        self._last_sent: list[str] = []
        self.is_answering = False
        """Whether the mirror has answered in the latest call of `send`."""

    def send(self) -> bool:
        """Send the named checkpoints, the journal, and the newest numbered one that is missing.

        Returns whether the mirror lacks further checkpoints.
        """
        pair, files = self._pair, self._pair.files
        if not pair.directory.path.is_dir():
            return False
        self.is_answering = False
        header = files.header()
        self.is_answering = True
        theirs, parts = files.checkpoints(), files.parts()
        with pair.scratch() as scratch:
            with pair.directory.changing, pair.clock.stopped():
                own = {n: each for n, each in pair.own().items() if each.text not in pair.void}
                pair.void |= {theirs[name].text for name in pair.deleted(own, theirs)}
                self._require_right_to_write(header, own, theirs)
                lacking = [
                    name
                    for name in sorted(self._kept(theirs | own).keys() & own.keys())
                    if theirs.get(name) != own[name] or own[name].unsent(parts)
                ]
                # Named ones first: a run that resumes from a step does not save them again.
                names = [n for n in lacking if not is_numbered(n)] + numbered(lacking)[-1:]
                for name in names:
                    _hold(pair.directory.path / name, own[name], parts, scratch / name)
            if not (names or self._is_writer):
                # A script that only evaluates must not displace one that trains, but it may log.
                if pair.has_mark(theirs) and files.journal_is_start_of(pair.journal):
                    files.put_journal(pair.journal)
                return False
            self._become_writer(header)
            sent = {n: own[n] for n in names if self._send_files(own[n], scratch / n, parts)}
        self._require_right_to_write(files.header(), own, theirs)
        self._publish(sent, theirs, parts)
        is_new, self._last_sent = names != self._last_sent, names  # A listing may lag behind.
        return is_new and len(lacking) > len(names)

    def _become_writer(self, header: Header | None) -> None:
        pair = self._pair
        if (mine := Header(run_in(pair.path), self._writer)) != header:
            pair.files.put_header(mine)
            if not (header and header.run) and pair.mark.exists():
                notify(
                    f"the mirror {pair.location} is empty, though this run has been mirrored "
                    "before, so all is sent again. If its disk is not mounted, mount it."
                )
        self._is_writer = True

    def _send_files(self, stored: Stored, held: Path, parts: dict[str, int]) -> bool:
        """Send what the mirror lacks of a checkpoint. Return False if that is damaged."""
        records = stored.unsent(parts)
        with self._pair.clock.stopped():
            damage = find_damage(held, records)
        if damage:
            self._pair.void.add(stored.text)
            notify(f"the checkpoint {held.name} is not sent to the mirror, since its {damage}.")
            return False
        for name, record in records.items():
            self._pair.files.put_file(held / name, record, parts)
        return True

    def _publish(self, sent: Checkpoints, theirs: Checkpoints, parts: dict[str, int]) -> None:
        """Write the journal and then the manifests, and delete what is no longer kept."""
        pair, now = self._pair, theirs | sent
        pair.files.put_journal(pair.journal)
        for name, stored in sent.items():
            pair.files.put_manifest(name, stored)
        kept = self._kept(now)
        pair.files.prune(now.keys() - kept.keys(), kept.values(), parts)
        pair.set_mark(kept)

    def _kept(self, checkpoints: Checkpoints) -> Checkpoints:
        """Return the named checkpoints, the newest numbered ones, and the last finite one."""
        void = self._pair.void
        sound = numbered(n for n, it in checkpoints.items() if it.files and it.text not in void)
        finite = [name for name in sound if checkpoints[name].is_finite]
        named = [name for name in checkpoints if not is_numbered(name)]
        return {name: checkpoints[name] for name in named + sound[-self._keep :] + finite[-1:]}

    def _require_right_to_write(
        self, header: Header | None, own: Checkpoints, theirs: Checkpoints
    ) -> None:
        if header is None or header.writer == self._writer:
            return
        self._pair.require_same_run(header, theirs)
        newest = max(map(step_of, numbered(own)), default=-1)
        is_ahead = any(step_of(name) > newest for name in numbered(self._kept(theirs)))
        if self._is_writer or is_ahead:
            raise ResumeError(
                "Another process has written this run to it since. End one of the two, and start "
                "the other again."
            )


def _hold(checkpoint: Path, stored: Stored, parts: dict[str, int], held: Path) -> None:
    """Link to a checkpoint's unsent files, so that they outlast its rotation."""
    held.mkdir(parents=True)
    for name in stored.unsent(parts):
        with contextlib.suppress(FileNotFoundError):  # It is then reported as damage.
            link_or_copy(checkpoint / name, held / name)
