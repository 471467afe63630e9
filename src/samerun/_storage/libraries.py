"""Which files belong to installed libraries, as opposed to the user's own code.

`pip install --target`, Spack, Nix and module systems put libraries on `PYTHONPATH`, where the
user's code may be too. The installer's `RECORD` files tell them apart.
"""

from __future__ import annotations

import contextlib
import functools
import os
import site
import sys
import sysconfig

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))


def is_installed(path: str) -> bool:
    """Say whether an absolute path is part of Python, of samerun or of an installed library."""
    entries = tuple(entry for entry in sys.path if isinstance(entry, str))
    return (path + os.sep).startswith(_prefixes(entries))


@functools.lru_cache(maxsize=4)
def _prefixes(entries: tuple[str, ...]) -> tuple[str, ...]:
    paths = [PACKAGE_FOLDER, sysconfig.get_path("stdlib"), site.getusersitepackages()]
    paths += site.getsitepackages()
    for entry in map(os.path.abspath, entries):
        if entry.endswith((f"{os.sep}site-packages", f"{os.sep}dist-packages", ".egg")):
            paths.append(entry)
        else:
            paths += [os.path.join(entry, name) for name in _installed_in(entry)]
    return tuple(os.path.join(path, "") for path in paths)


def _installed_in(folder: str) -> set[str]:
    """Return the names of the packages and modules that an installer has put in a folder."""
    try:
        # A project that is being worked on has an `.egg-info` at most, never a `.dist-info`.
        records = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return set()
    names = set(records)
    for record in records:
        # Each line starts with a path and a comma.
        with contextlib.suppress(OSError), open(f"{folder}/{record}/RECORD", "rb") as file:
            names |= {os.fsdecode(line.partition(b",")[0].partition(b"/")[0]) for line in file}
    return names - {"", ".", ".."}
