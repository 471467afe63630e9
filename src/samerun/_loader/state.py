"""A loader's position as a small JSON object. It is a stored format, which the manual describes.

Version 2 adds a `Mix`, a `Stream`, changed data and skipped steps. A position that needs none of
them is still written as version 1, which every release reads.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any, Final, NotRequired, TypedDict, cast

from samerun._errors import ResumeError, show
from samerun._order import ALGORITHM
from samerun._order.epoch_order import EpochOrder, Shuffle
from samerun._order.mixture import MixSource
from samerun._order.schedule import Kind, LastBatch, Order

OPTIONS: Final = ("seed", "shuffle", "global_batch_size", "last_batch")
"""The loader's arguments that a state records, and that must be the same on resume."""

_FORMAT = "samerun.loader"
_VERSION = 2
_POSITION = ("step", "epoch", "offset")
_TYPES: dict[str, type] = {
    **dict.fromkeys(("format", "algorithm", "last_batch", "checksum"), str),
    **dict.fromkeys(("version", "seed", "global_batch_size", *_POSITION), int),
}
_KIND_TYPES: dict[str, dict[str, type]] = {
    "dataset": {"length": int, "fingerprint": str},
    "mix": {"sources": dict, "since": int},
}
_WAY_OUT = "Pass what Loader.state_dict() returned, whole and unedited."


class DataState(TypedDict):
    """What a saved state says of one data set, and of how far it has been read."""

    length: int
    fingerprint: str
    blocks: NotRequired[str]  # under the block shuffle, a digest of the blocks' boundaries
    lane_size: NotRequired[int]  # under the block shuffle, the micro-batch size or 0
    growths: list[list[Any]]  # the offset, length and fingerprint of each `Growth` in this epoch
    epoch: int
    offset: int


class SourceState(DataState):
    """The saved state of one source of a `Mix`, at the step at which the weights began."""

    weight: float


class LoaderState(DataState):
    """A state with the keys of the newest version. Only a data set has a length and fingerprint."""

    format: str
    version: int
    algorithm: str
    kind: Kind
    seed: int
    shuffle: Shuffle
    global_batch_size: int
    last_batch: LastBatch
    step: int
    skipped: list[list[int]]
    sources: NotRequired[dict[str, SourceState]]
    since: NotRequired[int]  # for a `Mix`, the step at which its weights began
    checksum: str


def encode(order: Order, step: int, epoch: int, index: int) -> LoaderState:
    """Return the state from which `step`, the `index`-th of its epoch, is the next one.

    A state of version 1 lacks `kind`, `growths` and `skipped`.
    """
    state: dict[str, object] = {
        "format": _FORMAT,
        "version": _VERSION,
        "algorithm": ALGORITHM,
        "kind": order.kind,
        **_data_keys(order, epoch),
        **{option: getattr(order, option) for option in OPTIONS},
        "step": step,
        "epoch": epoch,
        "offset": index * order.global_batch_size,
        "skipped": order.skips.before(step),
    }
    is_unbroken = order.kind == "dataset" and step == epoch * order.steps_per_epoch + index
    if is_unbroken and not state["growths"] and not state["skipped"]:
        state["version"] = 1
        del state["kind"], state["growths"], state["skipped"]
    return cast("LoaderState", {**state, "checksum": _checksum(state)})


def checked(state: object) -> LoaderState:
    """Return a copy of a state of any version, with the keys of the newest, or raise."""
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        hint = " This is text: json.loads() it first." if isinstance(state, str | bytes) else ""
        raise ResumeError(f"{show(state)} is not the state of a samerun Loader.{hint} {_WAY_OUT}")
    version = state.get("version")
    if type(version) is int and version > _VERSION:
        raise ResumeError(
            f"The state has format version {version}, which is newer than the version {_VERSION} "
            "that this samerun reads. Upgrade samerun."
        )
    types = _types(state)
    for key, kind in types.items():
        if type(state.get(key)) is not kind:
            found = f"is {show(state[key])}" if key in state else "is missing"
            raise ResumeError(
                f"The state is damaged, for format version {show(version)}: {key!r} {found}. "
                f"{_WAY_OUT}"
            )
    if state["algorithm"] != ALGORITHM:
        raise ResumeError(
            f"The state's samples were ordered by the algorithm {show(state['algorithm'])}, and "
            f"this samerun only has {ALGORITHM!r}. Upgrade samerun."
        )
    known = {key: state[key] for key in types if key != "checksum"}
    try:
        checksum = _checksum(known)
    except (TypeError, ValueError):
        checksum = None
    if state["checksum"] != checksum:
        position = ", ".join(f"{key}={state[key]}" for key in ("version", *_POSITION))
        raise ResumeError(
            f"The state is damaged: its values ({position}) do not match its checksum. {_WAY_OUT}"
        )
    copied = json.loads(json.dumps(known))
    return cast("LoaderState", {"kind": "dataset", "growths": [], "skipped": [], **copied})


def _data_keys(order: Order, epoch: int) -> dict[str, object]:
    if order.mixture is not None:
        sources = copy.deepcopy(dict(order.mixture.inactive))
        sources |= {source.name: _source_keys(source) for source in order.mixture.sources}
        return {"sources": sources, "since": order.mixture.first_step}
    return _epoch_order_keys(order.epoch_order, epoch) if order.kind == "dataset" else {}


def _source_keys(source: MixSource) -> dict[str, object]:
    weight, epoch = source.weight, source.epoch_order.first_epoch
    return {
        "weight": int(weight) if weight % 1 == 0 and weight < 2**53 else weight,
        **_epoch_order_keys(source.epoch_order, epoch),
        "epoch": epoch,
        "offset": source.offset,
    }


def _epoch_order_keys(order: EpochOrder, epoch: int) -> dict[str, object]:
    growths = order.growths if epoch == order.first_epoch else ()
    keys: dict[str, object] = {"length": order.length, "fingerprint": order.fingerprint}
    if order.blocks is not None:
        keys |= {"blocks": order.blocks.digest, "lane_size": order.blocks.micro_batch_size or 0}
    return keys | {"growths": [[each.offset, each.length, each.fingerprint] for each in growths]}


def _types(state: Mapping[str, object]) -> dict[str, type]:
    """Return the keys that a state of this version, kind and shuffle must have, and their types."""
    is_newest, has_blocks = state.get("version") == _VERSION, state.get("shuffle") == "blocks"
    kind = str(state.get("kind")) if is_newest else "dataset"
    types = _TYPES | _KIND_TYPES.get(kind, {}) | {"shuffle": str if has_blocks else bool}
    if is_newest:
        types |= {"kind": str, "skipped": list}
    if is_newest and kind == "dataset":
        types |= {"growths": list}
    if has_blocks and kind == "dataset":
        types |= {"blocks": str, "lane_size": int}
    return types


def _checksum(state: Mapping[str, object]) -> str:
    return hashlib.blake2b(json.dumps(state, sort_keys=True).encode(), digest_size=8).hexdigest()
