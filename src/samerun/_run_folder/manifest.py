"""A checkpoint's `manifest.json`, a stored format (docs/reference/stored-formats.md).

The manifest is written last. It holds the format's version, the run's position, a checksum of every
other file, and one of itself. Verifying a checkpoint reads each file once and unpickles nothing.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import xxhash

from samerun._compat import exists
from samerun._errors import ResumeError
from samerun._storage.atomic import sync

_FORMAT = "samerun.checkpoint"
FILE_NAME, MIRROR_HEADER = "manifest.json", "mirror.json"

Conditions = dict[str, object]
"""What a run's bits depend on besides its data and its state, such as the kind of device."""
DEFAULT_CONDITIONS: Conditions = {
    "tensor_parallel_size": 1,
    "micro_batches_per_round": 1,
    "summation": "ordered",
    "rounding": "nearest",
}
"""A condition that has its value from this table is not recorded."""


class FileRecord(TypedDict):
    size: int
    xxh3_128: str


class SteeringFacts(TypedDict, total=False):
    stops: list[list[int]]
    """For each `run.stop()`: its step, and the largest `until` that does not continue the run."""
    changed_between_loops: list[str]
    """What has changed since the last loop, once the script has saved or stopped outside one."""


class RunFacts(SteeringFacts):
    """What a manifest says of the run. Early checkpoints of version 1 lack the optional keys."""

    step: int
    """The step at which the run continues."""
    loader: Mapping[str, object]
    conditions: Conditions
    """The conditions when `Run(...)` was called."""
    conditions_in_loop: NotRequired[Conditions]
    """The conditions that a script can change after `Run(...)`, at the time of the checkpoint."""
    settings: NotRequired[dict[str, str]]
    """The optimizers' and schedulers' settings, as the script constructed them."""
    flags: NotRequired[dict[str, bool]]
    """The `requires_grad` and `training` flags that the loop's body has changed."""
    flags_between_loops: NotRequired[dict[str, bool]]
    not_finite: NotRequired[str | None]
    """The name of a tensor that holds NaN or infinity, if any does."""
    replicas: NotRequired[dict[str, object]]
    """The options of `Replicas`, whose steps are rounds."""


class Manifest(RunFacts):
    files: dict[str, FileRecord]


def write_manifest(checkpoint: Path, facts: RunFacts, files: dict[str, FileRecord]) -> None:
    """Write the manifest, once `files` are on the disk, and fsync it and the folder."""
    manifest = {"format": _FORMAT, "version": _version_of(facts), **facts, "files": files}
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=1)
    (checkpoint / FILE_NAME).write_text(text)
    sync(checkpoint / FILE_NAME)
    sync(checkpoint)


def read_manifest(checkpoint: Path) -> Manifest | str:
    """Return a checkpoint's manifest, or else what is wrong with it. Other files are not read."""
    try:
        return parse_manifest((checkpoint / FILE_NAME).read_bytes(), checkpoint)
    except (FileNotFoundError, NotADirectoryError):
        return f"{FILE_NAME} is missing"


def parse_manifest(text: bytes, checkpoint: Path | str) -> Manifest | str:
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        return f"{FILE_NAME} is not JSON"
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        return f"{FILE_NAME} is not that of a samerun checkpoint"
    version, known = manifest.get("version"), _version_of(manifest)
    if type(version) is int and version > known:
        raise ResumeError(
            f"The checkpoint {checkpoint} has format version {version}, newer than the version "
            f"{known} that this samerun reads. Upgrade samerun, or move that checkpoint away."
        )
    if manifest.pop("checksum", None) != _checksum(manifest):
        return f"{FILE_NAME} does not match its checksum"
    return cast(Manifest, manifest)


def find_damage(checkpoint: Path, files: Mapping[str, FileRecord]) -> str | None:
    """Say how the first damaged one of `files` differs from its record, if any is damaged."""
    for name, record in files.items():
        if not exists(path := checkpoint / name):
            if exists(checkpoint.parent.parent / MIRROR_HEADER):
                raise ResumeError(
                    f"{checkpoint.parent.parent} is a mirror, whose checkpoints do not open in "
                    "place. To get them back, pass it as mirror= to a Run with an empty folder."
                )
            return f"{name} is missing"
        if (size := path.stat().st_size) != record["size"]:
            return f"{name} has {size:,} bytes instead of {record['size']:,}"
        if record_of(path) != record:
            return f"{name} does not match its checksum"
    return None


def record_of(path: Path) -> FileRecord:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, xxhash.xxh3_128)
        return {"size": file.tell(), "xxh3_128": digest.hexdigest()}


def _version_of(facts: Mapping[str, object]) -> int:
    """Return the version that these facts need.

    A reader of version 1 would train past a stop, one of version 2 would add in order, and one of
    version 3 would take replicas for a `Run`, or round to nearest.
    """
    conditions = facts.get("conditions")
    if "replicas" in facts or (isinstance(conditions, Mapping) and "rounding" in conditions):
        return 4
    if isinstance(conditions, Mapping) and "summation" in conditions:
        return 3
    return 2 if "stops" in facts else 1


def _checksum(manifest: Mapping[str, object]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
