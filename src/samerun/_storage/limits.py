"""Limits on open files, and on data: a small damaged file must not use up the machine."""

from __future__ import annotations

import errno
import resource
from dataclasses import dataclass

from samerun._storage.sizes import show_size

WAY_OUT = "If the file is sound and you trust it, pass check_limits=False."


class LimitError(ValueError):
    """A file or a block is past a limit."""


@dataclass(frozen=True)
class Limits:
    """The `repr` is in the keys of users' `index=` folders, so the name and fields are fixed."""

    record_bytes: int = 256 << 20
    """One line, record or archive member, as stored and after its own decompression."""
    nesting: int = 100
    image_pixels: int = 128 << 20
    expansion: int = 200
    """How many times its stored size a file or block may decompress to."""
    expanded_bytes: int = 512 << 20
    """Any file or block may decompress to this size, whatever its expansion."""

    def most_expanded(self, stored: int) -> int:
        return max(self.expanded_bytes, self.expansion * stored)

    def check_expanded(self, what: str, stored: int, expanded: int) -> None:
        if expanded > (most := self.most_expanded(stored)):
            raise LimitError(
                f"{what} is {show_size(stored)} and expands to more than the limit of "
                f"{show_size(most)}. {WAY_OUT}"
            )


NO_LIMITS = Limits(record_bytes=2**62, nesting=2**31, image_pixels=2**62, expanded_bytes=2**62)


def open_files_advice(error: BaseException | None) -> str:
    """Return a sentence to append if an error, or its cause, is a lack of file descriptors."""
    while error is not None and getattr(error, "errno", None) != errno.EMFILE:
        error = error.__cause__
    if error is None:
        return ""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return (
        f" This process may have only {limit:,} files open at once. Raise that with `ulimit -n` "
        "before starting Python, use fewer workers, or close files and loaders that are done with."
    )
