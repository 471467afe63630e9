"""The output folder of `save()`: locking it, and publishing it atomically.

The work is done in a hidden folder beside it, under a lease that all hosts respect. A hidden
*manifest* among the shards lists them and says what they were made from. Only files that a
manifest lists are ever deleted.
"""

from __future__ import annotations

import contextlib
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
from samerun._storage.atomic import exchange, replacing, sync
from samerun._storage.cache.inputs import Inputs
from samerun._storage.locks.lease import Lease, leased
from samerun._storage.network_fs import revalidate
from samerun._storage.paths import PathLike, as_text, local_path

MANIFEST = ".samerun-save.json"

_SHARD = re.compile(r"part-\d+\.[a-z]+")


class SaveManifest(NamedTuple):
    key: str
    inputs: str
    sizes: dict[str, int]  # by the shard's name
    written_ns: int  # tells two saves of the same data apart


class SaveFolder:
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
        self.new = self.work / "new"  # where the shards are written
        self._old = self.work / "old"
        self._lease: Lease | None = None

    def manifest(self) -> SaveManifest | None:
        revalidate(self.path)
        revalidate(self.path / MANIFEST)
        return _read_manifest(self.path)

    def holds(self, key: str) -> bool:
        """Return whether the folder has all the shards that a save with this key would write."""
        if (manifest := self.manifest()) is None or manifest.key != key:
            return False
        for name in manifest.sizes:
            revalidate(self.path / name)
        try:
            sizes = {name: (self.path / name).stat().st_size for name in manifest.sizes}
        except FileNotFoundError:
            return False
        return sizes == manifest.sizes and Inputs.loads(manifest.inputs.encode()).are_unchanged()

    def check_replaceable(self, overwrite: bool) -> None:
        names = os.listdir(self.path) if self.path.exists() else []
        if not names:
            return
        if (manifest := self.manifest()) is None:
            raise FileExistsError(
                f"{self.path} is not empty: it has {show(min(names))}. Pass a new folder. Even "
                "overwrite=True replaces only what save() wrote, and it wrote nothing there."
            )
        if not overwrite:
            raise FileExistsError(
                f"{self.path} already holds saved data. Pass overwrite=True to replace it, or "
                "pass a new folder."
            )
        if strays := sorted(set(filter(_SHARD.fullmatch, names)) - manifest.sizes.keys()):
            raise FileExistsError(
                f"{self.path / strays[0]} is named like a shard, but save() did not write it, so "
                "overwrite=True does not replace it. Move it away, or pass a new folder."
            )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other saves, and clean up after one killed while publishing."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path.parent, os.W_OK):
            raise PermissionError(
                f"Cannot save to {self.path}: it is built in {self.path.parent}, which is not "
                "writable. Pass a folder in one that is."
            )
        with leased(f"{self.work}.lock", f"the shards of {self.path}") as self._lease:
            for path in self.path, self.work, self.new, self._old:
                revalidate(path)
            with contextlib.suppress(FileNotFoundError):
                status = self.work.lstat()
                if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode):
                    raise PermissionError(
                        f"{self.work} is not a folder of yours, so this save cannot continue from "
                        "it. Have it deleted, or pass another folder."
                    )
            self._remove_old()
            yield

    def _require_lease(self) -> None:
        if self._lease is not None and self._lease.is_lost():
            raise RuntimeError(
                f"This process was paused for so long that another host took over the saving of "
                f"{self.path}. Call save() again, or on one rank only."
            )

    def discard_work(self) -> None:
        self._require_lease()
        if self.work.exists():
            # The header goes first, so that a kill here leaves no work that could be continued.
            for header in self.work.glob("*.json"):
                header.unlink()
            shutil.rmtree(self.work)

    def publish(self, shards: list[Path], key: str, inputs: Inputs, overwrite: bool) -> None:
        """Replace the output folder with `self.new`, which holds the finished shards."""
        self._require_lease()
        # Publishing changes the folder, which must not look like a change of the inputs.
        used = [*inputs.opened, *inputs.named]
        inside = (path for path in used if Path(os.path.realpath(path)).is_relative_to(self.path))
        inputs.written |= {str(self.path), *inside}
        sizes = {shard.name: shard.stat().st_size for shard in shards}
        saved = {"version": 1, "identity": key, "inputs": inputs.dumps().decode(), "shards": sizes}
        with written_whole(self.new / MANIFEST, self.work) as file:
            file.write(json.dumps(saved, indent=1).encode())
        sync(self.new)
        self.check_replaceable(overwrite)
        if self.path.exists():
            self.new.chmod(stat.S_IMODE(self.path.stat().st_mode))
        if self.manifest() is None:
            self.new.rename(self.path)
        else:
            self.new.rename(self._old)  # The swap then leaves the saved folder at `old`.
            if not exchange(self._old, self.path):
                self._old.rename(self.new)
                self.path.rename(self._old)
                self.new.rename(self.path)
        sync(self.path.parent)
        self._remove_old()
        self.discard_work()

    def _remove_old(self) -> None:
        """Delete the shards that were replaced, and move the user's own files back."""
        if not self._old.exists():
            return
        if not self.path.exists():  # A save was killed between two renames.
            self._old.rename(self.path)
            return
        manifest = _read_manifest(self._old)
        for entry in list(self._old.iterdir()):
            if manifest and entry.name in manifest.sizes:
                entry.unlink()
            elif entry.name != MANIFEST:
                home = self.path / entry.name
                if os.path.lexists(home):
                    raise FileExistsError(f"{entry} belongs at {home}, which is taken. Move one.")
                entry.rename(home)
        sync(self.path)
        (self._old / MANIFEST).unlink(missing_ok=True)
        self._old.rmdir()


@contextlib.contextmanager
def written_whole(path: Path, work: Path) -> Iterator[BinaryIO]:
    """Yield a file in `work` that is moved to `path` once it is complete and on the disk."""
    # The name is unique, since a killed call's workers may outlive its lease for a moment.
    draft = work / f"{path.name}.{os.urandom(8).hex()}.part"
    with replacing(path, draft=draft), open(draft, "wb") as file:
        yield file


def _read_manifest(folder: Path) -> SaveManifest | None:
    try:
        with open(folder / MANIFEST, "rb") as file:
            found, written_ns = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        return SaveManifest(found["identity"], found["inputs"], dict(found["shards"]), written_ns)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
