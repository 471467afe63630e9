"""The files of a run's mirror, a stored format (docs/reference/stored-formats.md).

An object store cannot rename or link, but it writes each object whole or not at all. So files are
stored in parts named after their checksums, where nothing is overwritten with other content and
frozen weights are stored once. A checkpoint appears, or is replaced, when its manifest is written.
Only names of the forms below are ever written or deleted.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import xxhash

from samerun._errors import ResumeError
from samerun._run_folder.manifest import (
    FILE_NAME,
    MIRROR_HEADER,
    FileRecord,
    Manifest,
    parse_manifest,
    record_of,
)
from samerun._storage.atomic import sync
from samerun._storage.remote.folders import Folder
from samerun._storage.threads import map_in_threads

_FORMAT, _VERSION = "samerun.mirror", 1
PART_BYTES = SEGMENT_BYTES = 4 << 20
_PARTS_AT_ONCE = 4

_MANIFEST = re.compile(r"checkpoints/([^./][^/]*)/manifest\.json")
# With the draft of a part, which a kill can leave on a disk.
_PART = re.compile(r"files/([0-9a-f]{32}\.[0-9]+|\.[0-9a-f]{32}\.[0-9]+\.[0-9a-f]{16}\.part)")


class Header(NamedTuple):
    run: str | None
    """Tells runs apart: the digest of the journal's first line."""
    writer: str | None
    """A random name of the `Run` object that may write."""


class Stored(NamedTuple):
    """A checkpoint's manifest as its file has it, and parsed or else what is wrong with it."""

    text: bytes
    manifest: Manifest | str

    @property
    def files(self) -> dict[str, FileRecord]:
        return {} if isinstance(self.manifest, str) else self.manifest["files"]

    @property
    def is_finite(self) -> bool:
        return not (isinstance(self.manifest, str) or self.manifest.get("not_finite"))

    def unsent(self, parts: dict[str, int]) -> dict[str, FileRecord]:
        """Return the files of which a mirror with these parts lacks any."""
        return {name: each for name, each in self.files.items() if _missing_parts(each, parts)}


Checkpoints = dict[str, Stored]


class MirrorFiles:
    """Reads and writes a mirror. `on_progress` is called whenever a write has arrived."""

    def __init__(self, folder: Folder, on_progress: Callable[[], None]) -> None:
        self._folder, self._on_progress = folder, on_progress
        self._damaged = set[str]()  # Parts that are there, but must be sent again.
        self._segments: list[int] | None = None  # The digests of the journal's, once known.

    def header(self) -> Header | None:
        """Return None for a new mirror. Refuse a place whose files a mirror would overwrite."""
        folder, text = self._folder, self._folder.get(MIRROR_HEADER)
        if text is None and not (self._checkpoint_names() or folder.get(_segment(0))):
            return None
        version = 0
        with contextlib.suppress(ValueError, LookupError, TypeError):
            fields = json.loads(text or b"")
            if fields["format"] == _FORMAT:
                version = int(fields["version"])
                if version <= _VERSION:
                    return Header(fields["run"], fields["writer"])
        if version > _VERSION:
            raise ResumeError(
                f"The mirror {folder.location} has format version {version}, newer than the "
                f"version {_VERSION} that this samerun reads. Upgrade samerun."
            )
        raise ResumeError(
            f"{folder.location} is in use, but its {MIRROR_HEADER} is missing or not samerun's. A "
            "run's folder, or a copy of one, cannot be a mirror. Pass an empty place as mirror=."
        )

    def put_header(self, header: Header) -> None:
        fields = {"format": _FORMAT, "version": _VERSION, **header._asdict()}
        self._put(MIRROR_HEADER, json.dumps(fields).encode())
        self._segments = None

    def checkpoints(self) -> Checkpoints:
        found = {}
        for name in self._checkpoint_names():
            if (text := self._folder.get(_manifest(name))) is not None:
                where = f"{self._folder.location}/checkpoints/{name}"
                found[name] = Stored(text, parse_manifest(text, where))
        return found

    def parts(self) -> dict[str, int]:
        """Return the size of each part that is there and not known to be damaged."""
        sizes = self._folder.sizes("files/", deep=False).items()
        return {n: size for n, size in sizes if _PART.fullmatch(n) and n not in self._damaged}

    def put_file(self, path: Path, record: FileRecord, parts: dict[str, int]) -> None:
        """Send those parts of a verified file that are not in `parts`, and add them to it."""

        def send(part: tuple[str, int]) -> None:
            name, size = part
            with path.open("rb") as file:
                file.seek(int(name.rpartition(".")[2]) * PART_BYTES)
                self._put(name, file.read(size))
            parts[name] = size
            self._damaged.discard(name)

        map_in_threads(send, _missing_parts(record, parts), _PARTS_AT_ONCE)

    def put_manifest(self, name: str, stored: Stored) -> None:
        self._put(_manifest(name), stored.text)

    def get_file(self, path: Path, record: FileRecord) -> Generator[bool, None, bool]:
        """Download a file, and return whether it is intact. Yields True while the work goes on."""
        names = list(_parts_of(record))
        with path.open("wb") as file:
            for start in range(0, len(names), _PARTS_AT_ONCE):
                batch = names[start : start + _PARTS_AT_ONCE]
                for data in map_in_threads(self._folder.get, batch, _PARTS_AT_ONCE):
                    file.write(data or b"")
                yield True
        sync(path)
        is_intact = record_of(path) == record
        if not is_intact:
            self._damaged.update(names)
        return is_intact

    def prune(self, names: Iterable[str], kept: Iterable[Stored], parts: Iterable[str]) -> None:
        """Delete the checkpoints `names`, and then those of `parts` that none of `kept` needs."""
        needed = {part for each in kept for r in each.files.values() for part in _parts_of(r)}
        for name in [*map(_manifest, sorted(names)), *(set(parts) - needed)]:
            self._folder.delete(name)
            self._on_progress()

    def get_journal(self) -> Iterator[bytes]:
        """Yield the journal's segments."""
        number = 0
        while data := self._folder.get(_segment(number)):
            yield data
            number += 1
            if len(data) != SEGMENT_BYTES:
                return

    def journal_is_start_of(self, path: Path) -> bool:
        pairs = itertools.zip_longest(self.get_journal(), _segments_of(path), fillvalue=b"")
        return all(own.startswith(theirs) for theirs, own in pairs)

    def put_journal(self, path: Path) -> None:
        """Send the segments that have changed. At any moment, the mirror has a journal's start."""
        known, self._segments = self._segments, None  # A request that fails may have taken effect.
        if known is None:
            known = list(map(xxhash.xxh3_128_intdigest, self.get_journal()))
        for number, data in enumerate(_segments_of(path)):
            digest = xxhash.xxh3_128_intdigest(data)
            if number >= len(known) or known[number] != digest:
                for later in reversed(range(number + 1, len(known))):
                    self._folder.delete(_segment(later))
                self._put(_segment(number), data)
                known[number:] = [digest]
        self._segments = known

    def _checkpoint_names(self) -> list[str]:
        matches = map(_MANIFEST.fullmatch, self._folder.sizes("checkpoints/", deep=True))
        return sorted(match[1] for match in matches if match)

    def _put(self, name: str, data: bytes) -> None:
        self._folder.put(name, data)
        self._on_progress()


def _missing_parts(record: FileRecord, parts: dict[str, int]) -> list[tuple[str, int]]:
    return [(name, size) for name, size in _parts_of(record).items() if parts.get(name) != size]


def _parts_of(record: FileRecord) -> dict[str, int]:
    """Return the size of each part of a file, by name."""
    sizes = (min(PART_BYTES, left) for left in range(record["size"], 0, -PART_BYTES))
    return {f"files/{record['xxh3_128']}.{number}": size for number, size in enumerate(sizes)}


def _segments_of(journal: Path) -> Iterator[bytes]:
    with contextlib.suppress(FileNotFoundError), journal.open("rb") as file:
        while data := file.read(SEGMENT_BYTES):
            yield data
            if len(data) < SEGMENT_BYTES:
                return  # The file may have grown since.


def _manifest(name: str) -> str:
    return f"checkpoints/{name}/{FILE_NAME}"


def _segment(number: int) -> str:
    return f"journal.jsonl.{number:06d}" if number else "journal.jsonl"
