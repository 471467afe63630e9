"""What it takes to share a folder with other hosts, as over NFS or Lustre.

A host may see only its own locks (NFS `nolock`, Lustre `localflock`), and may remember for a
minute that a file was absent.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import socket
from pathlib import Path

import xxhash

from samerun._storage.paths import PathLike


def host_id(folder: PathLike) -> str:
    """Return 8 hex digits. Processes with equal ids see each other's locks in `folder`."""
    mount = os.stat(folder).st_dev
    return xxhash.xxh32_hexdigest(boot_id() + os.fsencode(f"{socket.gethostname()} {mount}"))


@functools.cache
def boot_id() -> bytes:
    """Return the kernel's id of this boot, or nothing on a system that has none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return b""


def revalidate(path: PathLike) -> None:
    """Drop this host's cached look-up of a name that another host may have made or removed."""
    folder = os.path.dirname(path) or "."
    # NFS asks its server about a folder that is opened, and forgets the names if it has changed.
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY))
    # FUSE looks a name up afresh before creating it. Nothing is created: folders cannot be linked.
    with contextlib.suppress(OSError):
        os.link(os.path.join(folder, "."), path)


def is_gone(error: OSError) -> bool:
    """Say whether a file is absent, or was removed by another host while this one had it open."""
    return error.errno in (errno.ENOENT, errno.ESTALE)


def is_at(fd: int, path: str) -> bool:
    """Say whether a path still leads to an open file."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError as error:
        if not is_gone(error):
            raise
        return False
