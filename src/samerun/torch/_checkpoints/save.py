"""Writing checkpoints while training goes on.

The state is copied to host memory between two steps, and a thread writes the copy. Under FSDP,
tensor parallel or ZeRO-1, every rank writes a part, and the threads use a separate process group.
One checkpoint is written at a time. A resume sees it only after its final rename.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import NamedTuple

from samerun._run_folder.folder import DRIFT, RunFolder
from samerun._run_folder.manifest import FileRecord, RunFacts
from samerun.torch import _agreement
from samerun.torch._checkpoints import format as checkpoint_format
from samerun.torch._checkpoints import frozen
from samerun.torch._state import finite
from samerun.torch._state.layout import Layout, Snapshot
from samerun.torch._tensors.serialize import pack
from samerun.torch._warnings import OnceWarner

# A small state is written in less time than a step takes. Waiting for that write means that the
# checkpoint survives a kill in the next step.
_SMALL_BYTES, _WAIT_IF_SMALL_S = 16 << 20, 1.0


class _Order(NamedTuple):
    """A checkpoint to write, as `Checkpointer.save` describes it."""

    facts: RunFacts
    names: Sequence[str]
    is_numbered: bool
    linked: dict[Path, FileRecord]


def call_name(step: int) -> str:
    return f"the checkpoint at step {step}"


class Checkpointer:
    """The constructor is a collective. `keep` is how many of the newest checkpoints stay."""

    def __init__(self, layout: Layout, folder: RunFolder, keep: int, warner: OnceWarner) -> None:
        self._layout, self._comm = layout, layout.topology.comm
        self._folder, self._keep, self._warner = folder, keep, warner
        self.writers = layout.make_writers()
        """The communicator of the threads that write."""
        self.always_waits = False
        """Whether a memory plan has no room for the copy."""
        self.saved_step = 0
        """The step of the newest checkpoint, finished or not, or else the run's first step."""
        # Not `Thread.join`: after Ctrl-C there, Python 3.11 takes a live thread for ended.
        self._pending: futures.Future[_Order] | None = None
        self._never_finite = set[str]()  # Tensors with infinity by design, like a causal mask.
        # After a warning of NaN gradients, NaN checkpoints get none until a finite one is saved.
        self._began_after_nan_warning = self._was_finite_after_nan_warning = False

    def note_start(self, step: int, not_finite: str | None) -> None:
        """Call after resuming. `not_finite` is the tensor that the manifest flags, if any."""
        self.saved_step = step
        if self._layout.has_checkpoint_part:
            found = finite.not_finite(pack(self._layout.state.capture()).tensors)
            self._never_finite = {n for n in found if not n.startswith("gradients.")} - {not_finite}

    def save(
        self, facts: RunFacts, *, names: Sequence[str] = (), numbered: bool = True, wait: bool
    ) -> None:
        """Start a checkpoint, on all ranks. With `wait`, block until it is on the disk.

        The state is written once, and becomes the step's numbered checkpoint and one for each of
        `names`. If the step has a numbered one already, only a call without names replaces it.
        Without `numbered` there are only the names, and no run resumes from this state.
        """
        assert self._pending is None
        wait |= self.always_waits
        step, call, journal = facts["step"], call_name(facts["step"]), self._folder.journal
        linked = self._layout.state.settle(call)
        if found := _agreement.drift(self._layout.topology, call, self._layout.state):
            self._comm.on_first(call, lambda: journal.event("stop", at_step=step, reason=DRIFT))
            raise RuntimeError(
                f"The ranks' models have drifted apart, so no checkpoint was written: {found}. "
                "Something outside Run.backward changes the model by rank: look for code under "
                "`if rank == 0`, a forward pass in training mode, or a generator with no seed."
            )
        self._began_after_nan_warning = finite.TOPIC in self._warner.given
        if (snapshot := self._layout.snapshot(call, copy=not wait)) is not None:
            self._start_thread(snapshot, _Order(facts, sorted(set(names)), numbered, linked))
        self._comm.on_all(call, lambda: self.poll(wait=wait))
        if numbered:
            self.saved_step = step

    def poll(self, *, wait: bool) -> None:
        """If the background write has ended, record it in the journal or raise its error."""
        pending = self._pending
        if pending is None or not (wait or pending.done()):
            return
        futures.wait([pending])  # After Ctrl-C here, the checkpoint is still pending.
        self._pending = None
        facts, _, is_numbered, _ = pending.result()
        if not self._comm.is_keeper:
            return
        step = facts["step"]
        if is_numbered:
            self.saved_step = step  # Ctrl-C may have ended the `save` that began it.
            with self._folder.deferring_errors() as journal:
                journal.event("checkpoint", at_step=step)
        if not (name := facts["not_finite"]):
            self._was_finite_after_nan_warning |= self._began_after_nan_warning
        elif self._was_finite_after_nan_warning or finite.TOPIC not in self._warner.given:
            self._warner.warn(
                "checkpoint not finite",
                f"The checkpoint at step {step} is not finite: {name} holds NaN or infinity. "
                + self._folder.checkpoints.advice_after_nan(),
            )

    def _start_thread(self, snapshot: Snapshot, order: _Order) -> None:
        checkpoint_format.import_dcp()
        is_small = sum(piece.data.nbytes for piece in snapshot.pieces.values()) < _SMALL_BYTES
        # Not the extras, which may hold infinity on purpose, such as the best loss so far.
        prefixes = ["model.", "optimizer.", "parameters."]
        if not finite.is_left_to_a_scaler(self._layout.state):  # Scaled gradients may overflow.
            prefixes.append("gradients.")
        call, groups = call_name(order.facts["step"]), frozen.groups_of(self._layout.state)

        def first_not_finite() -> str | None:
            trained = {
                name: piece.data
                for name, piece in snapshot.pieces.items()
                if name.startswith(tuple(prefixes)) and name not in self._never_finite
            }
            return next(iter(finite.not_finite(trained)), None)

        def work() -> None:
            try:
                by_rank = self.writers.on_all(call, first_not_finite)
                order.facts["not_finite"] = next(filter(None, by_rank), None)
                self._write(snapshot, order, groups)
            except BaseException as error:
                pending.set_exception(error)
            else:
                pending.set_result(order)

        self._pending = pending = futures.Future[_Order]()
        try:
            # Not a daemon: a script that ends with its loop still open must finish the checkpoint.
            threading.Thread(target=work, name="samerun-checkpoint").start()
        except RuntimeError:
            self._pending = None
            raise
        if is_small:
            futures.wait([pending], _WAIT_IF_SMALL_S)

    def _write(self, snapshot: Snapshot, order: _Order, groups: list[list[str]]) -> None:
        """Write and publish a checkpoint with the other writers. A failure changes nothing."""
        facts, names, is_numbered, linked = order
        writers, directory, step = self.writers, self._folder.checkpoints, facts["step"]
        call, rank, pieces = call_name(step), writers.rank, snapshot.pieces

        def begin() -> tuple[str, str | None]:
            name, earlier = directory.make_draft().name, directory.paths()
            return name, earlier[-1].name if earlier else None

        def write_own() -> None:
            previous = directory.path / newest if newest else None
            files = frozen.plan_files(groups, pieces)
            checkpoint_format.write_pieces(draft, rank, pieces, files, previous)

        def publish() -> None:
            checkpoint_format.finish(draft, writers.size, snapshot.structure, facts, linked)
            with directory.changing:
                directory.publish(draft, step if is_numbered else None, self._keep, names)
            if self._folder.mirror is not None:
                self._folder.mirror.wake()

        try:
            draft_name, newest = writers.on_first(call, begin)
            draft = directory.path / draft_name
            writers.on_all(call, write_own)
            writers.on_first(call, publish)
        except OSError as error:
            what = f"the checkpoint {directory.path_of(step)}"
            raise directory.write_error(what, error) from error
        finally:
            if rank == 0:
                directory.delete_hidden()
