"""A checkpoint's `manifest.json`, a stored format (docs/reference/stored-formats.md).

The manifest is written last. It holds the format's version, the run's position, a checksum of every
other file, and one of itself. Verifying a checkpoint reads each file once and unpickles nothing.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import xxhash

from samerun._compat import exists
from samerun._errors import ResumeError
from samerun._run_folder import fsync

_FORMAT = "samerun.checkpoint"
_VERSION = 1
_FILE_NAME = "manifest.json"

Conditions = dict[str, object]
"""What a run's bits depend on besides its data and its state, such as the kind of device."""


class FileRecord(TypedDict):
    size: int
    xxh3_128: str


class RunFacts(TypedDict):
    """What a manifest says of the run. Early checkpoints of version 1 lack the optional keys."""

    step: int
    """The step at which the run continues."""
    loader: Mapping[str, object]
    conditions: Conditions
    """As they were in `Run(...)`."""
    conditions_in_loop: NotRequired[Conditions]
    """Those that a script can still change after `Run(...)`, as they were at the checkpoint."""
    settings: NotRequired[dict[str, str]]
    """The optimizers' and schedulers' settings, as the script constructed them."""
    flags: NotRequired[dict[str, bool]]
    """The `requires_grad` and `training` flags that the loop's body has changed."""
    flags_between_loops: NotRequired[dict[str, bool]]
    not_finite: NotRequired[str | None]
    """The name of a tensor that holds NaN or infinity, if any does."""


class Manifest(RunFacts):
    files: dict[str, FileRecord]


class DamagedCheckpointError(Exception):
    """Says what is wrong with a checkpoint's manifest."""


def write_manifest(checkpoint: Path, facts: RunFacts, files: dict[str, FileRecord]) -> None:
    """Complete a checkpoint whose `files` are on the disk, and wait until all of it is."""
    manifest = {"format": _FORMAT, "version": _VERSION, **facts, "files": files}
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)
    fsync.write_file(checkpoint / _FILE_NAME, text.encode())
    fsync.sync_folder(checkpoint)


def read_manifest(checkpoint: Path) -> Manifest:
    """Return a checkpoint's manifest, if that is as it was written. Other files are not read."""
    try:
        manifest = json.loads((checkpoint / _FILE_NAME).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError(f"{_FILE_NAME} is missing") from None
    except (ValueError, RecursionError):
        raise DamagedCheckpointError(f"{_FILE_NAME} is not JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise DamagedCheckpointError(f"{_FILE_NAME} is not that of a samerun checkpoint")
    version = manifest.get("version")
    if type(version) is int and version > _VERSION:
        raise ResumeError(
            f"The checkpoint {checkpoint} has format version {version}, which is newer than the "
            f"version {_VERSION} that this samerun reads. Upgrade samerun, or move that checkpoint "
            "away."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        raise DamagedCheckpointError(f"{_FILE_NAME} does not match its checksum")
    return cast(Manifest, manifest)


def find_damage(checkpoint: Path, files: Mapping[str, FileRecord]) -> str | None:
    """Say how the first damaged one of `files` differs from its record, if any is damaged."""
    for name, record in files.items():
        if not exists(path := checkpoint / name):
            return f"{name} is missing"
        if (size := path.stat().st_size) != record["size"]:
            return f"{name} has {size:,} bytes instead of {record['size']:,}"
        if record_of(path) != record:
            return f"{name} does not match its checksum"
    return None


def record_of(path: Path) -> FileRecord:
    digest, size = xxhash.xxh3_128(), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
            size += len(chunk)
    return {"size": size, "xxh3_128": digest.hexdigest()}


def _checksum(manifest: Mapping[str, object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
