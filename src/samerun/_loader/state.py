"""A loader's position as a small JSON object. This is a stored format: see docs/formats.md."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from samerun._errors import ResumeError, show
from samerun._order import ALGORITHM
from samerun._order.schedule import Order

_FORMAT = "samerun.loader"
_VERSION = 1
_OPTIONS = ("seed", "shuffle", "global_batch_size", "last_batch")
_POSITION = ("step", "epoch", "offset")
_TYPES: dict[str, type] = {
    **dict.fromkeys(("format", "algorithm", "fingerprint", "last_batch", "checksum"), str),
    **dict.fromkeys(("version", "length", "seed", "global_batch_size", *_POSITION), int),
    "shuffle": bool,
}
_BLOCK_TYPES: dict[str, type] = {"shuffle": str, "blocks": str, "lane_size": int}
_WAY_OUT = "Pass what Loader.state_dict() returned, whole and unedited."


def encode(order: Order, fingerprint: str, step: int) -> dict[str, Any]:
    """Return the state from which `step` is the next one."""
    epoch, index = divmod(step, order.steps_per_epoch)
    state = {
        "format": _FORMAT,
        "version": _VERSION,
        "algorithm": ALGORITHM,
        "length": order.length,
        "fingerprint": fingerprint,
        **{option: getattr(order, option) for option in _OPTIONS},
        "step": step,
        "epoch": epoch,
        "offset": index * order.global_batch_size,
    }
    if order.blocks is not None:
        state |= {"blocks": order.blocks.digest, "lane_size": order.blocks.micro_batch_size or 0}
    return {**state, "checksum": _checksum(state)}


def decode(state: object, order: Order, fingerprint: str) -> int:
    """Return the step that `state` continues at, if it was saved with this data and order."""
    ours = encode(order, fingerprint, 0)
    saved = _checked(state)
    differences = []
    if saved["length"] != order.length:
        differences.append(
            f"the data had {saved['length']:,} samples and has {order.length:,} (its length)"
        )
    elif saved["fingerprint"] != fingerprint:
        differences.append(
            f"the data's fingerprint was {saved['fingerprint']} and is {fingerprint} "
            "(other files, another select() or concat(), or another fingerprint=)"
        )
    differences += [
        f"{option} was {saved[option]!r} and is {ours[option]!r}"
        for option in _OPTIONS
        if saved[option] != ours[option]
    ]
    if not differences and order.blocks is not None:
        differences += _block_differences(saved, ours)
    if differences:
        raise ResumeError(
            f"The state was saved by another loader: {'; '.join(differences)}. Resuming would "
            "repeat some samples and skip others. Restore what differs, or start a new run."
        )
    return int(saved["step"])


def _block_differences(saved: Mapping[str, Any], ours: dict[str, Any]) -> list[str]:
    if saved["lane_size"] != ours["lane_size"]:
        was, now = saved["lane_size"] or None, ours["lane_size"] or None
        return [f"micro_batch_size, which shuffle='blocks' depends on, was {was} and is {now}"]
    return ["the data is cut into other blocks"] * (saved["blocks"] != ours["blocks"])


def _checked(state: object) -> Mapping[str, Any]:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        hint = " This is text: json.loads() it first." if isinstance(state, str | bytes) else ""
        raise ResumeError(f"{show(state)} is not the state of a samerun Loader.{hint} {_WAY_OUT}")
    version = state.get("version")
    if type(version) is int and version > _VERSION:
        raise ResumeError(
            f"The state has format version {version}, which is newer than the version {_VERSION} "
            "that this samerun reads. Upgrade samerun."
        )
    types = _TYPES | (_BLOCK_TYPES if state.get("shuffle") == "blocks" else {})
    for key, kind in types.items():
        if type(state.get(key)) is not kind:
            found = f"is {show(state[key])}" if key in state else "is missing"
            raise ResumeError(f"The state is damaged: {key!r} {found}. {_WAY_OUT}")
    if state["algorithm"] != ALGORITHM:
        raise ResumeError(
            f"The state's samples were ordered by the algorithm {show(state['algorithm'])}, and "
            f"this samerun only has {ALGORITHM!r}. Upgrade samerun."
        )
    if state["checksum"] != _checksum({key: state[key] for key in types if key != "checksum"}):
        position = ", ".join(f"{key}={state[key]}" for key in ("version", *_POSITION))
        raise ResumeError(
            f"The state is damaged: its values ({position}) do not match its checksum. {_WAY_OUT}"
        )
    return state


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.blake2b(json.dumps(state, sort_keys=True).encode(), digest_size=8).hexdigest()
