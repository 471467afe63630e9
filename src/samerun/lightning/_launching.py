"""Under torchrun and samerun's launchers: the ranks that they have started, and their restarts.

They choose the number of ranks, and may choose another at each start. So it overrules `devices`.
"""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samerun import _trial
from samerun._compat import lightning as compat
from samerun._run_folder.folder import checked_path
from samerun._run_folder.restarts import checkpoint_to_resume
from samerun._world import Placement
from samerun.lightning._package import pl

_environments: Any = importlib.import_module(f"{pl.__name__}.plugins.environments")


class Environment(_environments.LightningEnvironment):  # type: ignore[misc]
    creates_processes_externally = True

    def __init__(self, place: Placement) -> None:
        super().__init__()
        self.place = place

    def world_size(self) -> int:
        return self.place.world.world_size

    def global_rank(self) -> int:
        return self.place.world.rank

    def teardown(self) -> None:
        """Keep WORLD_SIZE, which the base class deletes."""


class Launcher:
    """Starts no process. It chooses the checkpoint, and in a sweep it moves the folders."""

    is_interactive_compatible = True

    def __init__(self) -> None:
        self.named_folder: Path | None = None
        """In a sweep: `default_root_dir`, before the trial's folder took its place."""
        self.is_restart = False
        """Whether it has chosen the latest `fit`'s checkpoint."""

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit":
            return function(*args, **kwargs)
        if _trial.grant():
            self.named_folder = self.named_folder or checked_path(trainer.default_root_dir)
            compat.move_root(trainer, _trial.folder_for(self.named_folder))
        call = inspect.signature(function).bind(*args, **kwargs)
        asked = call.arguments.get("ckpt_path")
        given = None if asked in (None, "last") else os.fspath(asked)
        folder = checked_path(trainer.default_root_dir).resolve()
        chosen = checkpoint_to_resume(folder, given, speaks=trainer.is_global_zero)
        self.is_restart = chosen is not None and chosen != given
        if chosen != given:
            call.arguments["ckpt_path"] = chosen
        return function(*call.args, **call.kwargs)

    def kill(self, signal: int) -> None:
        """Do nothing: the other ranks are not this one's to end."""


def keep_checkpoints_in_trial(trainer: Any) -> None:
    """Trials run at the same time, and must not write or resume each other's checkpoints."""
    folder = Path(trainer.default_root_dir).resolve()
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, pl.callbacks.ModelCheckpoint):
            moved = _trial.redirected(Path(callback.dirpath or folder / "checkpoints")).resolve()
            callback.dirpath = str(moved if moved.is_relative_to(folder) else folder / moved.name)


def without_folder(trainer: Any) -> list[Any]:
    """Return the `ModelCheckpoint`s that take the logger's folder, which is new at each start."""
    kind = pl.callbacks.ModelCheckpoint
    return [each for each in trainer.callbacks if isinstance(each, kind) and each.dirpath is None]


def keep_folders(callbacks: list[Any], checkpoint: dict[str, Any]) -> None:
    """Give each the folder that it had. In another, it would forget its best checkpoint."""
    for callback in callbacks:
        saved = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        callback.dirpath = saved.get("dirpath", callback.dirpath)
