"""The folder that is saved to: who may write it, and how it appears in one step.

The work is done in a hidden folder beside it, under a claim that all hosts respect. A hidden
*marker* among the shards lists them and says what they were made from. Only files that a marker
lists are ever deleted.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from samerun._errors import show
from samerun._storage.cache.inputs import Inputs
from samerun._storage.claims import Claim, claimed
from samerun._storage.hosts import look_again
from samerun._storage.paths import PathLike, as_text, local_path

MARKER = ".samerun-save.json"

_SHARD = re.compile(r"part-\d+\.[a-z]+")
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Marker(NamedTuple):
    identity: str
    inputs: str
    sizes: dict[str, int]
    written_ns: int


class Folder:
    def __init__(self, directory: PathLike) -> None:
        as_text(directory)  # It refuses an empty path, which `Path` takes for the working folder.
        text = local_path(directory, "The local folder of save()")
        self.path = Path(os.path.realpath(os.path.expanduser(text)))
        for path in self.path, *self.path.parents:
            if os.path.lexists(path) and not path.is_dir():
                error = FileExistsError if path == self.path else NotADirectoryError
                raise error(f"Cannot save to {text}: {path} is a file. Pass another folder.")
        is_here = self.path.exists() and self.path.samefile(".")
        if is_here or os.path.ismount(self.path):
            raise ValueError(
                f"{self.path} is {'the working directory' if is_here else 'a mount point'}, so it "
                f"cannot be replaced in one step. Pass a folder in it, like {self.path / 'data'}."
            )
        digest = hashlib.sha256(os.fsencode(self.path.name)).hexdigest()[:8]
        self.work = self.path.with_name(f".{self.path.name[:40]}.{digest}.samerun-saving")
        self.new = self.work / "new"
        self._lock = Path(f"{self.work}.lock")
        self._old = self.work / "old"
        self._claim: Claim | None = None

    def marker(self) -> Marker | None:
        look_again(self.path)
        look_again(self.path / MARKER)
        return _marker(self.path)

    def holds(self, identity: str) -> bool:
        """Say whether the folder has all the shards that a save of this identity would write."""
        if (marker := self.marker()) is None or marker.identity != identity:
            return False
        for name in marker.sizes:
            look_again(self.path / name)
        try:
            is_whole = all((self.path / n).stat().st_size == s for n, s in marker.sizes.items())
        except FileNotFoundError:
            return False
        return is_whole and Inputs.loads(marker.inputs.encode()).are_unchanged()

    def check_replaceable(self, overwrite: bool) -> None:
        if not (names := os.listdir(self.path) if self.path.exists() else []):
            return
        if (marker := self.marker()) is None:
            raise FileExistsError(
                f"{self.path} is not empty: it has {show(min(names))}. Pass a new folder. Even "
                "overwrite=True replaces only what save() wrote, and it wrote nothing there."
            )
        if not overwrite:
            raise FileExistsError(
                f"{self.path} already holds saved data. Pass overwrite=True to replace it, or "
                "pass a new folder."
            )
        if strays := sorted(set(filter(_SHARD.fullmatch, names)) - marker.sizes.keys()):
            raise FileExistsError(
                f"{self.path / strays[0]} is named like a shard, but save() did not write it, so "
                "overwrite=True does not replace it. Move it away, or pass a new folder."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for any other process that saves here, and finish what a killed one had begun."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path.parent, os.W_OK):
            raise PermissionError(
                f"Cannot save to {self.path}: it is built in {self.path.parent}, which is not "
                f"writable. Pass a folder in one that is."
            )
        with claimed(str(self._lock), f"the shards of {self.path}") as self._claim:
            for path in self.path, self.work, self.new, self._old:
                look_again(path)
            self._check_private()
            self._retire_old()
            yield

    def _require_claim(self) -> None:
        if self._claim is not None and self._claim.is_lost():
            raise RuntimeError(
                f"This process stood still for so long that another host took over the saving of "
                f"{self.path}. Call save() again, or on one rank only."
            )

    def start_work(self) -> None:
        self.discard_work()
        self.work.mkdir(0o700)

    def discard_work(self) -> None:
        self._require_claim()
        if self.work.exists():
            # Pieces go only after what vouches for them, whenever a kill comes.
            for note in self.work.glob("*.json"):
                note.unlink()
            shutil.rmtree(self.work)

    def publish(self, shards: list[Path], identity: str, inputs: Inputs, overwrite: bool) -> None:
        """Put the finished shards, which lie in `new`, in the folder's place."""
        self._require_claim()
        # Publishing changes the folder, which must not look like a change of the inputs.
        inside = (p for p in [*inputs.opened, *inputs.named] if self._contains(p))
        inputs.written |= {str(self.path), *inside}
        sizes = {shard.name: shard.stat().st_size for shard in shards}
        marker = {"identity": identity, "inputs": inputs.dumps().decode(), "shards": sizes}
        with written_whole(self.new / MARKER, self.work) as file:
            file.write(json.dumps({"version": 1, **marker}, indent=1).encode())
        _sync(self.new)
        self.check_replaceable(overwrite)
        if self.path.exists():
            self.new.chmod(stat.S_IMODE(self.path.stat().st_mode))
        if self.marker() is None:
            self.new.rename(self.path)
        else:
            self._replace()
        _sync(self.path.parent)
        self._retire_old()
        self.discard_work()

    def _contains(self, path: str) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.path)

    def _replace(self) -> None:
        self.new.rename(self._old)
        if not _exchange(self._old, self.path):
            self._old.rename(self.new)
            self.path.rename(self._old)
            self.new.rename(self.path)

    def _retire_old(self) -> None:
        """Delete the shards that were replaced, and hand the user's own files back."""
        if not self._old.exists():
            return
        if not self.path.exists():  # A kill came between two renames.
            self._old.rename(self.path)
            return
        marker = _marker(self._old)
        for entry in list(self._old.iterdir()):
            if marker and entry.name in marker.sizes:
                entry.unlink()
            elif entry.name != MARKER:
                if os.path.lexists(home := self.path / entry.name):
                    raise FileExistsError(f"{entry} belongs at {home}, which is taken. Move one.")
                entry.rename(home)
        _sync(self.path)
        (self._old / MARKER).unlink(missing_ok=True)
        self._old.rmdir()

    def _check_private(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            status = self.work.lstat()
            if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
                raise PermissionError(
                    f"{self.work} is not a folder of yours, so this save cannot continue from it. "
                    "Have it deleted, or pass another folder."
                )


@contextlib.contextmanager
def written_whole(path: Path, work: Path) -> Iterator[BinaryIO]:
    """Yield a file that gets its name only once it is complete and on the disk."""
    # A name of its own, since a killed call's workers may outlive its claim for a moment.
    part = work / f"{path.name}.{os.urandom(8).hex()}.part"
    try:
        with open(part, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        part.rename(path)
    finally:
        part.unlink(missing_ok=True)


def _marker(folder: Path) -> Marker | None:
    try:
        with open(folder / MARKER, "rb") as file:
            found, written_ns = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        return Marker(found["identity"], found["inputs"], dict(found["shards"]), written_ns)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders in one step, if the system can. NFS, for one, cannot."""
    if (rename := getattr(ctypes.CDLL(None), "renameat2", None)) is None:
        return False
    return bool(rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE) == 0)
