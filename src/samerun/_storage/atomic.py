"""Replacing a file in one step, so that readers and crashes see the old content or the new."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def replacing(
    path: str | os.PathLike[str], *, draft: Path | None = None, durable: bool = True
) -> Iterator[Path]:
    """Yield a path to write, which is renamed to `path` if the block ends without an error.

    Args:
        path: The file to create or replace.
        draft: The path to yield, on the same file system. By default a hidden, unique name beside
            `path`. A lone writer can pass a fixed one, so that kills leave one draft at most.
        durable: Whether to flush the content to the disk before the rename.
    """
    path = Path(path)
    draft = draft or path.with_name(f".{path.name}.{os.urandom(8).hex()}.part")
    try:
        yield draft
        if durable:
            sync(draft)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. Return False where that cannot be done, as on NFS or macOS."""
    if (rename := getattr(ctypes.CDLL(None), "renameat2", None)) is None:
        return False
    return bool(rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name, or copy it where there are no hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        sync(target)


def sync(path: Path) -> None:
    """Call fsync on a file or a folder, so that it survives a power cut."""
    is_folder = path.is_dir()
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError:
        if not is_folder:  # Several network file systems refuse to sync a folder.
            raise
    finally:
        os.close(descriptor)
