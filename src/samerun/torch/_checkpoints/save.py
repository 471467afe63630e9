"""Writing checkpoints while training goes on.

The state is copied to host memory at a step boundary, and a thread writes the copy. If no rank has
the whole state, each writes its own part, and their threads talk over a process group of their own.
One checkpoint is under way at a time. It counts once it is published in the checkpoint directory.
"""

from __future__ import annotations

import threading
from concurrent import futures

from samerun._run_folder.checkpoints import CheckpointDirectory
from samerun._run_folder.manifest import RunFacts
from samerun.torch._checkpoints import format as checkpoint_format
from samerun.torch._state import finite
from samerun.torch._state.layout import Layout, Snapshot
from samerun.torch._tensors.serialize import pack

# A small state is written in less time than a step takes. Waiting for it means that a kill in the
# next step finds it on the disk.
_SMALL_BYTES, _WAIT_IF_SMALL_S = 16 << 20, 1.0


def call_name(step: int) -> str:
    return f"the checkpoint at step {step}"


class CheckpointWriter:
    """All ranks make one together. `keep` is how many of the newest checkpoints stay."""

    def __init__(self, layout: Layout, directory: CheckpointDirectory, keep: int) -> None:
        self._layout, self._directory, self._keep = layout, directory, keep
        self.writers = layout.make_writers()
        """The communicator of the threads that write."""
        self.not_finite: str | None = None
        """A tensor that holds NaN or infinity in the latest checkpoint, but not at the start."""
        self._never_finite = set[str]()  # such as a causal mask
        # Not `Thread.join`: after Ctrl-C there, Python 3.11 takes a live thread for ended.
        self._pending: futures.Future[int] | None = None

    def note_start(self, not_finite: str | None) -> None:
        """Call once any checkpoint is loaded, with the tensor that it names as not finite."""
        if self._layout.has_checkpoint_part:
            found = finite.not_finite(pack(self._layout.state.capture()).tensors)
            self._never_finite = {n for n in found if not n.startswith("gradients.")} - {not_finite}

    def start(self, facts: RunFacts, *, copy: bool) -> None:
        """Begin a checkpoint, on every rank.

        Without `copy`, the state must stay as it is until `finished` has returned the step.
        """
        assert self._pending is None
        snapshot = self._layout.snapshot(call_name(facts["step"]), copy=copy)
        if snapshot is None:
            return
        checkpoint_format.import_dcp()
        is_small = sum(piece.data.nbytes for piece in snapshot.pieces.values()) < _SMALL_BYTES
        has_scaler = finite.is_left_to_a_scaler(self._layout.state)
        self._pending = pending = futures.Future[int]()
        work = snapshot, facts, has_scaler, pending
        try:
            # Not a daemon: a script that ends with its loop still open must finish the checkpoint.
            threading.Thread(target=self._work, args=work, name="samerun-checkpoint").start()
        except RuntimeError:
            self._pending = None
            raise
        if is_small:
            futures.wait([pending], _WAIT_IF_SMALL_S)

    def finished(self, *, wait: bool) -> int | None:
        """Return the step of a checkpoint that has just been published, or raise why it has not."""
        pending = self._pending
        if pending is None or not (wait or pending.done()):
            return None
        futures.wait([pending])  # After Ctrl-C here, the checkpoint is still pending.
        self._pending = None
        return pending.result()

    def _work(
        self, snapshot: Snapshot, facts: RunFacts, has_scaler: bool, pending: futures.Future[int]
    ) -> None:
        try:
            call = call_name(facts["step"])
            names = self.writers.on_all(call, lambda: self._first_not_finite(snapshot, has_scaler))
            self.not_finite = next(filter(None, names), None)
            self._write(call, snapshot, {**facts, "not_finite": self.not_finite})
        except BaseException as error:
            pending.set_exception(error)
        else:
            pending.set_result(facts["step"])

    def _write(self, call: str, snapshot: Snapshot, facts: RunFacts) -> None:
        """Write and publish a checkpoint with the other writers. A failure changes nothing."""
        writers, directory = self.writers, self._directory
        path = directory.path_of(facts["step"])

        def write_own_part() -> None:
            checkpoint_format.write_pieces(draft, writers.rank, snapshot.pieces)

        def publish() -> None:
            checkpoint_format.finish(draft, writers.size, snapshot.structure, facts)
            directory.publish(draft, path)
            directory.hide_old(self._keep)

        try:
            draft = directory.path / writers.on_first(call, lambda: directory.make_draft().name)
            writers.on_all(call, write_own_part)
            writers.on_first(call, publish)
        except OSError as error:
            problem = f"Cannot write the checkpoint {path}: {error.strerror or error}."
            advice = directory.advice_after_failed_write()
            raise OSError(error.errno, f"{problem} {advice}") from error
        finally:
            if writers.rank == 0:
                directory.delete_hidden()

    def _first_not_finite(self, snapshot: Snapshot, has_scaler: bool) -> str | None:
        # Not the extras, which may hold infinity on purpose, such as the best loss so far.
        prefixes = ["model.", "optimizer.", "parameters."]
        if not has_scaler:  # Under a GradScaler, gradients overflow now and then by design.
            prefixes.append("gradients.")
        trained = {
            name: piece.data
            for name, piece in snapshot.pieces.items()
            if name.startswith(tuple(prefixes)) and name not in self._never_finite
        }
        return next(iter(finite.not_finite(trained)), None)
