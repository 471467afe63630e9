"""Replacing a file in one step, so that readers and crashes see the old content or the new."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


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
