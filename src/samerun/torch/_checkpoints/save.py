"""Writing checkpoints while training goes on.

The state is copied to host memory at a step boundary, and a thread writes the copy. With a sharded
state each rank writes its own parts, and the threads talk over a group of their own. One checkpoint
is under way at a time, and it counts from the moment that it appears on the shelf.
"""

from __future__ import annotations

import threading
from typing import Any

from samerun._run_folder.checkpoints import Shelf
from samerun.torch._checkpoints import format as _checkpoint
from samerun.torch._checkpoints.format import Piece
from samerun.torch._comm.communicator import Communicator
from samerun.torch._comm.topology import Topology
from samerun.torch._state import finite
from samerun.torch._state.training_state import TrainingState, capture_generators
from samerun.torch._tensors.serialize import Packed, pack, references
from samerun.torch._tensors.shards import box_of, is_split, local

# A small state is written in less time than a step takes. Waiting for it means that a kill in the
# next step finds it on the disk.
_SMALL_BYTES, _WAIT_IF_SMALL_S = 16 << 20, 1.0


class Saver:
    def __init__(self, topology: Topology, state: TrainingState, shelf: Shelf) -> None:
        self._topology, self._state, self._shelf = topology, state, shelf
        self.writers = (
            Communicator.of_all_ranks(own_group=True) if state.is_spread else Communicator.alone()
        )
        self.not_finite: str | None = None
        """A tensor that holds NaN or infinity in the latest checkpoint, but not at the start."""
        self._never_finite = set[str]()  # such as a causal mask
        # Not `Thread.join`: after Ctrl-C there, Python 3.11 takes a live thread for ended.
        self._written: threading.Event | None = None
        self._step = 0
        self._error: BaseException | None = None

    def note_start(self, not_finite: str | None) -> None:
        """Call once any checkpoint is loaded, with the tensor that it names as not finite."""
        if self._topology.comm.rank == 0 or self._state.is_spread:
            found = finite.not_finite(pack(self._state.capture()).tensors)
            self._never_finite = {n for n in found if not n.startswith("gradients.")} - {not_finite}

    def start(self, call: str, step: int, facts: dict[str, Any], *, copy: bool) -> None:
        """Begin the checkpoint that continues at `step`, on every rank.

        Without `copy`, the state must stay as it is until `finished` has returned the step.
        """
        assert self._written is None
        comm, state = self._topology.comm, self._state
        structure, pieces = b"", dict[str, Piece]()
        others = self._optimizer_states(call) if state.owners else {}

        def snapshot() -> None:
            nonlocal structure, pieces
            if comm.rank == 0 or state.is_spread:
                packed = self._packed(others)
                structure, pieces = packed.structure, self._pieces(packed, copy)

        comm.on_all(call, snapshot)
        if comm.rank == 0 or state.is_spread:
            _checkpoint.import_engine()
            is_small = sum(piece.data.nbytes for piece in pieces.values()) < _SMALL_BYTES
            self._step = step
            # Not a daemon: a script that ends with its loop still open must finish the checkpoint.
            self._written = written = threading.Event()
            work = structure, pieces, facts, finite.is_left_to_a_scaler(state), written
            try:
                threading.Thread(target=self._write, args=work, name="samerun-checkpoint").start()
            except RuntimeError:
                self._written = None
                raise
            written.wait(_WAIT_IF_SMALL_S * is_small)

    def finished(self, *, wait: bool) -> int | None:
        """Return the step of a checkpoint that has just become whole, or raise why it has not."""
        if self._written is None or not self._written.wait(None if wait else 0):
            return None
        self._written, error, self._error = None, self._error, None
        if error is not None:
            raise error
        return self._step

    def _write(
        self,
        structure: bytes,
        pieces: dict[str, Piece],
        facts: dict[str, Any],
        has_scaler: bool,
        written: threading.Event,
    ) -> None:
        try:
            call = f"the checkpoint at step {self._step}"
            names = self.writers.on_all(call, lambda: self._first_not_finite(pieces, has_scaler))
            self.not_finite = next(filter(None, names), None)
            facts = facts | {"not_finite": self.not_finite}
            self._shelf.add(self.writers, self._step, structure, pieces, facts)
        except BaseException as error:
            self._error = error
        finally:
            written.set()

    def _first_not_finite(self, pieces: dict[str, Piece], has_scaler: bool) -> str | None:
        # Not the extras, which may hold infinity on purpose, such as the best loss so far.
        kinds = ("model.", "optimizer.", "parameters.") + ("gradients.",) * (not has_scaler)
        trained = {
            name: piece.data
            for name, piece in pieces.items()
            if name.startswith(kinds) and name not in self._never_finite
        }
        return next(iter(finite.not_finite(trained)), None)

    def _optimizer_states(self, call: str) -> dict[int, Any]:
        """Return what all ranks' optimizers hold, with references in place of the tensors."""
        by_rank = self._topology.comm.on_all(call, lambda: self._own_optimizer_state().structure)
        parts = (references(each)["optimizer"]["state"] for each in by_rank[1:])
        return {index: value for part in parts for index, value in part.items()}

    def _own_optimizer_state(self) -> Packed:
        own = {"optimizer": {"state": self._state.optimizer.state_dict()["state"]}}
        return pack(own, unnamed=f"other.rank{self._topology.comm.rank}")

    def _packed(self, others: dict[int, Any]) -> Packed:
        state = self._state
        if state.owners and self._topology.comm.rank:
            return self._own_optimizer_state()
        captured = state.capture()
        if others:
            merged = captured["optimizer"]["state"] | others
            captured["optimizer"]["state"] = dict(sorted(merged.items()))
        more = {"outline": state.outline(), "generators": capture_generators(state.device)}
        return pack(captured | more)

    def _pieces(self, packed: Packed, copy: bool) -> dict[str, Piece]:
        pieces = {}
        for name, tensor in packed.tensors.items():
            box = box_of(tensor, self._topology.coordinate)
            is_mine = box.share if is_split(tensor) else self._state.owners or not box.is_copy
            if is_mine or (not tensor.numel() and self._topology.comm.rank == 0):
                data = local(tensor).to("cpu", copy=True) if copy else local(tensor)
                pieces[name] = Piece(data, tuple(tensor.shape), box.offsets)
        return pieces
