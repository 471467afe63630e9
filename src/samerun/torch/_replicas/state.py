"""What a checkpoint of `Replicas` holds besides a `Run`'s state (docs/reference/stored-formats.md).

That is each replica's position and the name of its local state's file, and the stale rounds.
"""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from samerun._errors import ResumeError, show
from samerun._loader.core import LoaderCore
from samerun._loader.resuming import OnChange
from samerun._notices import notify
from samerun._run_folder.manifest import FileRecord
from samerun.torch._comm.communicator import Communicator
from samerun.torch._replicas.exchange import wait_for
from samerun.torch._replicas.mean import Outcome
from samerun.torch._replicas.roster import CALL, Roster
from samerun.torch._replicas.store import SavedFile, Store
from samerun.torch._state.training_state import SavedState, TrainingState


class ReplicasState(TrainingState):
    """Call `attach` before anything is loaded or saved."""

    unfinished_round: int | None = None
    """The round of a call of `train` that has not returned."""

    def __init__(self, *objects: Any) -> None:
        super().__init__(*objects)
        self.pending: deque[Future[Outcome]] = deque()
        """The rounds that have been started and not yet applied, oldest first."""
        self._positions: dict[str, Any] = {}  # At the latest checkpoint, as are the files.
        self._files: dict[str, SavedFile] = {}

    def attach(self, comm: Communicator, roster: Roster, store: Store) -> None:
        self._comm, self._roster, self._store = comm, roster, store

    def check_is_whole(self) -> None:
        if self.unfinished_round is not None:
            raise RuntimeError(
                f"train() failed or was interrupted in round {self.unfinished_round}, when some "
                "replicas had trained already. Build the model and the optimizer again and make "
                "new Replicas, which continue from the newest checkpoint."
            )

    def settle(self, call: str) -> dict[Path, FileRecord]:
        def save_own() -> tuple[dict[str, Any], dict[str, SavedFile]]:
            positions = {name: _position(loader) for name, loader in self._roster.own().items()}
            return positions, self._store.save()

        self._comm.on_all(call, self.check_is_whole)
        for outcome in self.pending:
            wait_for(outcome).result()
        for positions, files in self._comm.on_all(call, save_own):
            self._positions |= positions
            self._files |= files
        paths = {self._store.path / name: record for name, record in self._files.values()}
        is_shared = not self._roster.has_sites
        return {path: record for path, record in paths.items() if is_shared or path.exists()}

    def capture(self) -> SavedState:
        saved = super().capture()
        saved["replicas"] = {
            "loaders": dict(sorted(self._positions.items())),
            "files": {name: list(file) for name, file in sorted(self._files.items())},
            "pending": [outcome.result() for outcome in self.pending],
        }
        return saved

    def apply(self, state: SavedState) -> None:
        super().apply(state)
        saved = state["replicas"]
        self._positions = saved["loaders"]
        self._files = {name: SavedFile(*file) for name, file in saved["files"].items()}
        self.pending = deque(Future() for _ in saved["pending"])
        for future, outcome in zip(self.pending, saved["pending"], strict=True):
            future.set_result(outcome)

    @property
    def is_resumed(self) -> bool:
        return bool(self._positions)

    def hand_out(self, on_change: OnChange) -> list[str]:
        """Give the replicas what was loaded. Return the changes of data that were accepted."""
        roster = self._roster

        def load_own() -> list[str]:
            own, changes = roster.own(), []
            self._store.resume({name: self._files[name] for name in own if name in self._files})
            for name, loader in (roster.loaders if roster.trains_anywhere else own).items():
                changes += _go_to(self._positions[name], name, loader, on_change)
            return changes

        if not self.is_resumed and roster.down:
            raise ValueError(
                f"No rank has ever hosted the replica {roster.down[0]!r}: its loader is None on "
                "all. Give it a Loader on one rank. A site may be down later, but all must be up "
                "when the run first starts. With `samerun launch --nodes MIN:MAX`, start the nodes "
                "together, or raise --max-restarts so that the job tries until the last has joined."
            )
        if roster.down and self._comm.is_keeper:
            notify(f"no rank hosts {show(roster.down)}, so the rounds go on without that data.")
        self._comm.on_first(CALL, lambda: self._store.recover(self._files.values()))
        by_rank = self._comm.on_all(CALL, load_own) if self.is_resumed else []
        return sorted({change for changes in by_rank for change in changes})


def _position(loader: LoaderCore) -> dict[str, Any]:
    state = loader.cursor.state_at(loader.cursor.committed)
    return {"state": state, "micro_batch_size": loader.micro_batch_size}


def _go_to(
    position: dict[str, Any], name: str, loader: LoaderCore, on_change: OnChange
) -> list[str]:
    try:
        changes = loader.load(position["state"], on_change)
    except ResumeError as error:
        raise ResumeError(f"The replica {name!r} cannot go on. {error}") from None
    if (was := position["micro_batch_size"]) != loader.micro_batch_size:
        changes.append(f"micro_batch_size was {was} and is {loader.micro_batch_size}")
        if on_change == "raise":
            raise ResumeError(
                f"The replica {name!r} cannot go on: its {changes[-1]}, which changes the bits. "
                "Restore it, or pass on_change='extend' to accept that."
            )
    return [f"for {name!r}, {change}" for change in changes]
