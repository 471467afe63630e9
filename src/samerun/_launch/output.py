"""The launcher's own lines, which go to stderr between those of the ranks."""

import contextlib
import sys


def say(message: str) -> None:
    """Print a message, unless it is empty. A terminal that has gone must not prevent a save."""
    if message:
        with contextlib.suppress(OSError):
            sys.stderr.write(f"samerun launch: {message}\n")
            sys.stderr.flush()
