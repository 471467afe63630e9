"""Checking what is passed to `Run.log`, on one rank and across the ranks."""

from __future__ import annotations

import contextlib
import numbers
import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from samerun._errors import show
from samerun._journal import MAX_NAME_LENGTH, OWN_NAMES
from samerun.torch._comm.communicator import Communicator
from samerun.torch._tensors.shards import is_dtensor

_CALL = "Run.log"


class RankAgreement:
    """`log` waits for no other rank. So they learn later what this one has logged or refused."""

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm
        self.logged: dict[str, float] = {}
        """What this rank has logged since the last comparison. The caller sends it to all."""
        self.refusal: Exception | None = None
        """What `checked` has raised in this step. The caller clears it."""
        self._warned_of = set[str]()

    def checked(self, logged: object) -> dict[str, float]:
        """Return the values as floats, by name, and note them."""
        try:
            values = _floats(logged)
        except (TypeError, ValueError) as error:
            self.refusal = type(error)(str(error))  # a copy, without the caller's frames
            raise
        if self._comm.size > 1:
            self.logged |= {name: values[name] for name in values.keys() - self._warned_of}
        return values

    def share_refusal(self) -> bool:
        """Call this when a step is left early. If `log` raised in it, the other ranks raise too.

        They do so at their next message, or lose the connection if they send none within seconds.
        Returns whether some rank has left because of another's refusal. That rank may be anywhere
        in the script by now, so no further message can follow.
        """
        comm = self._comm
        if self.refusal is not None and comm.size > 1:
            # `log` has raised on this rank already, so nothing is raised again.
            with contextlib.suppress(TypeError, ValueError, RuntimeError), comm.limited_wait(0, ""):
                comm.all_gather(_CALL, None, self.refusal)
        return _CALL in comm.failed_calls and not comm.all_have_failed

    def compare(self, by_rank: Sequence[Mapping[str, float]]) -> None:
        """Warn, once for each name, if another rank has logged what rank 0 has not."""
        self.logged = {}
        for rank, theirs in enumerate(by_rank[1:], 1):
            if theirs == by_rank[0]:
                continue
            differing = {
                name for name in theirs if repr(theirs[name]) != repr(by_rank[0].get(name))
            }
            if names := sorted(differing - self._warned_of):
                self._warned_of |= differing
                warnings.warn(
                    f"Rank {rank} has logged other values than rank 0 for {show(names)}. Only "
                    "rank 0's are recorded, so the history may depend on the number of ranks. Take "
                    "totals from run.sums or run.evaluate. Log a rank's own numbers, such as "
                    "times, on rank 0 alone.",
                    stacklevel=1,
                )


def _floats(values: object) -> dict[str, float]:
    if not isinstance(values, Mapping):
        raise TypeError(f"log() takes a dict, not {show(values)}. Pass {{'accuracy': 0.9}}, say.")
    return {_name(name): _number(name, value) for name, value in values.items()}


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"log() got the name {show(name)}, which is not a string. Use str() on it.")
    if name == "step" or name in OWN_NAMES:
        raise ValueError(
            f"log() got the name {name!r}, which the run records by itself, as a column of "
            f"history(). Leave it out, or choose another name, such as 'train/{name}'."
        )
    if not 0 < len(name) <= MAX_NAME_LENGTH or name.encode(errors="replace").decode() != name:
        raise ValueError(
            f"log() got the name {show(name)}. Use 1 to {MAX_NAME_LENGTH:,} characters that UTF-8 "
            "can encode."
        )
    return name


def _number(name: str, value: object) -> float:
    if is_dtensor(value):
        # Gathering it here would hang a script that logs on rank 0 alone.
        if not all(placement.is_replicate() for placement in value.placements):
            raise ValueError(
                f"log() got a DTensor for {name!r}, of which each rank holds only a part. Call "
                "full_tensor() on every rank, and log the result."
            )
        value = value.to_local()
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if any(length != 1 for length in value.shape):
            raise TypeError(
                f"log() got an array of shape {tuple(value.shape)} for {name!r}, not one number. "
                "Log its mean, or each element under a name of its own."
            )
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"log() got {show(value)} for {name!r}, which is not a real number. Pass an int, a "
            "float, or a tensor of one element; or leave the name out."
        )
    try:
        return float(value)
    except OverflowError:
        raise ValueError(
            f"log() got a number for {name!r} that no float holds. Scale it."
        ) from None
