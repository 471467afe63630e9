"""Which of the cache's files are removed when it is full: the least recently used, indexes last.

A file's access time says when it was last used. Files that a process is writing, and results that a
process is reading, are not evicted. On this host, their `flock` marks them. Another host's lock
may be invisible, so these marker files count instead, for an hour after their last change:

    DIGEST.HOST.KIND.part   that host is writing an entry
    DIGEST.HOST.used        that host is reading a result
    DIGEST.claim            the lease of the process that is writing a result
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from samerun._storage.locks import lease
from samerun._storage.locks.flock import remove_if_unlocked
from samerun._storage.network_fs import host_id

_ENTRY = re.compile(r"[0-9a-f]{40}\.([0-9a-f]{8}\.)?(index|block|result)(\.part)?")
_MARKER = re.compile(r"([0-9a-f]{40})\.(?:claim|([0-9a-f]{8})\.(?:used|\w+\.part))")
_MARKER_LASTS_S = 3600.0


class Usage(NamedTuple):
    """One file in the cache. Sorting gives the order of eviction."""

    is_index: bool
    used_ns: int
    size: int
    path: str

    @property
    def kind(self) -> str:
        return self.path.removesuffix(".part").rpartition(".")[2]


def list_usage(folder: str) -> list[Usage]:
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        for name in filter(_ENTRY.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(path)
                is_index = name.endswith(".index")
                found.append(Usage(is_index, status.st_atime_ns, status.st_size, path))
    return found


def evict(folder: str, keep: int) -> int:
    """Evict down to `keep` bytes, and return the bytes left. `keep=0` clears the cache."""
    # Listed first, or a file that another host begins in between would seem abandoned.
    listed = sorted(list_usage(folder))
    spared = _in_use_elsewhere(folder, is_clearing=not keep)
    used, candidates = sum(entry.size for entry in listed), []
    for entry in listed:
        if os.path.basename(entry.path) in spared:
            continue
        # An unfinished result can be continued. Any other unfinished file is useless.
        if entry.kind == "result" or not entry.path.endswith(".part"):
            candidates.append(entry)
        elif remove_if_unlocked(entry.path):
            used -= entry.size
    for entry in candidates:
        if keep and used <= keep:
            break
        # Removing a result that is being read would free nothing, so only clearing does that.
        if entry.kind != "result" or not (keep or entry.path.endswith(".part")):
            Path(entry.path).unlink(missing_ok=True)
            used -= entry.size
        elif remove_if_unlocked(entry.path):
            used -= entry.size
    return used


def _in_use_elsewhere(folder: str, *, is_clearing: bool) -> set[str]:
    """Return the names that other hosts are writing or reading, and remove outdated markers."""
    names, here = set(), host_id(folder)
    for marker in filter(None, map(_MARKER.fullmatch, os.listdir(folder))):
        name, digest, host = marker[0], marker[1], marker[2]
        path = os.path.join(folder, name)
        with contextlib.suppress(FileNotFoundError):
            is_old = time.time() - os.stat(path).st_mtime > _MARKER_LASTS_S
            if name.endswith(".claim"):
                if is_old or lease.is_from(path, here):
                    remove_if_unlocked(path)
                else:
                    names.add(f"{digest}.result.part")
            elif name.endswith(".used") and (is_old or is_clearing):
                os.unlink(path)
            elif not is_old and host != here:
                names.add(f"{digest}.result" if name.endswith(".used") else name)
    return names
