"""A loader's position as a small JSON object. This is a stored format: see docs/formats.md.

Version 2 adds a `Mix`, a `Stream`, changed data and skipped steps. A position that needs none of
them is still written as version 1, which every release reads.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Mapping
from typing import Any

from samerun._errors import ResumeError, show
from samerun._order import ALGORITHM
from samerun._order.epoch_order import EpochOrder
from samerun._order.mixture import Mixture
from samerun._order.schedule import Order

LoaderState = dict[str, Any]

OPTIONS = ("seed", "shuffle", "global_batch_size", "last_batch")

_FORMAT = "samerun.loader"
_VERSION = 2
_POSITION = ("step", "epoch", "offset")
_TYPES: dict[str, type] = {
    **dict.fromkeys(("format", "algorithm", "last_batch", "checksum"), str),
    **dict.fromkeys(("version", "seed", "global_batch_size", *_POSITION), int),
}
_ADDED_TYPES: dict[str, type] = {"kind": str, "skipped": list}
_KIND_TYPES: dict[str, dict[str, type]] = {
    "dataset": {"length": int, "fingerprint": str},
    "mix": {"sources": dict, "since": int},
}
_BLOCK_TYPES: dict[str, type] = {"blocks": str, "lane_size": int}
_WAY_OUT = "Pass what Loader.state_dict() returned, whole and unedited."


def encode(order: Order, step: int, epoch: int, index: int) -> dict[str, Any]:
    """Return the state from which `step`, the `index`-th of its epoch, is the next one."""
    state = {
        "format": _FORMAT,
        "version": _VERSION,
        "algorithm": ALGORITHM,
        "kind": order.kind,
        **(_course(order.epoch_order, epoch) if order.kind == "dataset" else {}),
        **({} if order.mixture is None else _mixture(order.mixture)),
        **{option: getattr(order, option) for option in OPTIONS},
        "step": step,
        "epoch": epoch,
        "offset": index * order.global_batch_size,
        "skipped": order.skips.before(step),
    }
    is_unchanged = order.kind == "dataset" and step == epoch * order.steps_per_epoch + index
    if is_unchanged and not state["growths"] and not state["skipped"]:
        state["version"] = 1
        del state["kind"], state["growths"], state["skipped"]
    return {**state, "checksum": _checksum(state)}


def checked(state: object) -> dict[str, Any]:
    """Return an undamaged state of any version, with the keys of the newest."""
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
    return {"kind": "dataset", "growths": [], "skipped": [], **json.loads(json.dumps(known))}


def source_state(course: EpochOrder, weight: float, offset: int) -> dict[str, Any]:
    """Return the entry of one source of a `Mix`."""
    return {
        "weight": int(weight) if weight % 1 == 0 and weight < 2**53 else weight,
        **_course(course, course.first_epoch),
        "epoch": course.first_epoch,
        "offset": offset,
    }


def _course(course: EpochOrder, epoch: int) -> dict[str, Any]:
    growths = course.growths if epoch == course.first_epoch else ()
    state = {"length": course.length, "fingerprint": course.fingerprint}
    if (blocks := course.blocks) is not None:
        state |= {"blocks": blocks.digest, "lane_size": blocks.micro_batch_size or 0}
    return state | {"growths": [[each.offset, each.length, each.fingerprint] for each in growths]}


def _mixture(mixture: Mixture) -> dict[str, Any]:
    sources = {s.name: source_state(s.epoch_order, s.weight, s.offset) for s in mixture.sources}
    return {"sources": copy.deepcopy(dict(mixture.inactive)) | sources, "since": mixture.first_step}


def _types(state: Mapping[str, Any]) -> dict[str, type]:
    is_newest, has_blocks = state.get("version") == _VERSION, state.get("shuffle") == "blocks"
    kind = str(state.get("kind")) if is_newest else "dataset"
    types = _TYPES | _KIND_TYPES.get(kind, {}) | {"shuffle": str if has_blocks else bool}
    if is_newest:
        types |= _ADDED_TYPES | ({"growths": list} if kind == "dataset" else {})
    return types | (_BLOCK_TYPES if has_blocks and kind == "dataset" else {})


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(state, sort_keys=True).encode(), digest_size=8).hexdigest()
