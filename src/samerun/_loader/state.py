"""A loader's position as a small JSON object. It is a stored format, which the manual describes.

Version 2 adds a `Mix`, a `Stream`, changed data and skipped steps. Version 3 adds weights, lengths,
changing batch sizes and `shuffle_within_step`. A position is written in the lowest version that can
hold it, so that an earlier release reads what it can continue, and refuses the rest.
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
from samerun._order.order import Kind, LastBatch, Order

OPTIONS: Final = ("seed", "shuffle", "last_batch")
"""The loader's arguments that a state records, and that must be the same on resume."""

_FORMAT = "samerun.loader"
_VERSION = 3
_POSITION = ("step", "epoch", "offset")
_TYPES: dict[str, type] = {
    **dict.fromkeys(("format", "algorithm", "last_batch", "checksum"), str),
    **dict.fromkeys(("version", "seed", "global_batch_size", *_POSITION), int),
}
_KIND_TYPES: dict[str, dict[str, type]] = {
    "dataset": {"length": int, "fingerprint": str},
    "mix": {"sources": dict, "since": int},
}
_VERSION_3_TYPES: dict[str, type] = {
    "sizes": list,
    "index": int,
    "weights": str,
    "lengths": str,
    "shuffle_within_step": bool,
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
    global_batch_size: int  # of step 0
    sizes: list[list[int]]  # each size, after the step at which it begins
    weights: str  # a fingerprint, or "" for none
    lengths: str  # the same
    shuffle_within_step: bool
    index: int  # the steps of this epoch that are done
    last_batch: LastBatch
    step: int
    skipped: list[list[int]]
    sources: NotRequired[dict[str, SourceState]]
    since: NotRequired[int]  # for a `Mix`, the step at which its weights began
    checksum: str


def encode(order: Order, step: int, epoch: int, index: int) -> LoaderState:
    """Return the state from which `step`, the `index`-th of its epoch, is the next one.

    A state of an earlier version lacks the keys of the later ones.
    """
    state: dict[str, object] = {
        "format": _FORMAT,
        "version": 2,
        "algorithm": ALGORITHM,
        "kind": order.kind,
        **_data_keys(order, epoch),
        "seed": order.seed,
        "shuffle": order.shuffle,
        "global_batch_size": order.global_batch_size,
        "last_batch": order.last_batch,
        "step": step,
        "epoch": epoch,
        "offset": order.offset(step, index),
        "skipped": order.skips.before(step),
    }
    is_unbroken = order.kind == "dataset" and step == epoch * order.steps_per_epoch + index
    if order.size_changes or any(sampling_options(order).values()):
        sizes = [[first, size] for first, size in order.sizes.by_step.items()]
        state |= {"version": 3, "sizes": sizes, "index": index, **sampling_options(order)}
    elif is_unbroken and not state["growths"] and not state["skipped"]:
        state["version"] = 1
        del state["kind"], state["growths"], state["skipped"]
    return cast("LoaderState", {**state, "checksum": _checksum(state)})


def sampling_options(order: Order) -> dict[str, str | bool]:
    """Return the options that draw or rearrange a step's rows, as a state records them."""
    return {
        "weights": order.weights.fingerprint if order.weights else "",
        "lengths": order.lengths.fingerprint if order.lengths else "",
        "shuffle_within_step": order.shuffle_within_step,
    }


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
    size = copied["global_batch_size"]
    before_2 = {"kind": "dataset", "growths": [], "skipped": []}
    before_3 = {"sizes": [[0, size]], "index": copied["offset"] // size}
    before_3 |= {"weights": "", "lengths": "", "shuffle_within_step": False}
    return cast("LoaderState", {**before_2, **before_3, **copied})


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
    version, has_blocks = state.get("version"), state.get("shuffle") == "blocks"
    has_kind = version in (2, 3)
    kind = str(state.get("kind")) if has_kind else "dataset"
    types = _TYPES | _KIND_TYPES.get(kind, {}) | {"shuffle": str if has_blocks else bool}
    if version == 3:
        types |= _VERSION_3_TYPES
    if has_kind:
        types |= {"kind": str, "skipped": list}
    if has_kind and kind == "dataset":
        types |= {"growths": list}
    if has_blocks and kind == "dataset":
        types |= {"blocks": str, "lane_size": int}
    return types


def _checksum(state: Mapping[str, object]) -> str:
    return hashlib.blake2b(json.dumps(state, sort_keys=True).encode(), digest_size=8).hexdigest()
