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
            with open(draft, "rb+") as file:
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
