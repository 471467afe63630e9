"""`Backup`: weights, optimizer and position in one file, which one rename puts in place.

It is Keras's own weights file, with the position as an attribute, so `load_weights` reads it.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import TypedDict

import h5py  # type: ignore[import-untyped, import-not-found, unused-ignore]
import keras
import numpy as np

from samerun._compat import exists
from samerun._compat import keras as compat
from samerun._errors import ResumeError, check_choice, check_int, show
from samerun._loader.loader import core_of
from samerun._loader.resuming import ON_CHANGE, OnChange
from samerun._loader.state import LoaderState
from samerun._storage import atomic
from samerun._storage.paths import local_path
from samerun._world import World
from samerun.keras._batches import Batches

_ATTRIBUTE = "samerun"  # the HDF5 attribute that holds a backup's `_Note`
_VERSION = 1


class _Note(TypedDict):
    """The attribute's JSON. This is a stored format."""

    version: int
    epoch: int
    loader: LoaderState


class Backup(keras.callbacks.Callback):  # type: ignore[misc]
    """Resumes `fit` at the step where it stopped, in place of `BackupAndRestore`.

    It saves at the end of each epoch and when `stop_training` is set. The file stays afterwards.

    Args:
        directory: A local or mounted folder that every process can read. Rank 0 writes it.
        batches: What `fit` is given.
        every_steps: Also saves after this many steps.
        on_change: As for `Loader.load_state_dict`.
    """

    __module__ = "samerun.keras"

    def __init__(
        self,
        directory: str | os.PathLike[str],
        batches: Batches,
        *,
        every_steps: int | None = None,
        on_change: OnChange = "raise",
    ) -> None:
        super().__init__()
        if not isinstance(batches, Batches):
            raise TypeError(f"batches={show(batches)} is not a samerun.keras.Batches. Pass fit's.")
        if every_steps is not None:
            every_steps = check_int("every_steps", every_steps, minimum=1)
        check_choice("on_change", on_change, ON_CHANGE)
        self._path = local_path(directory, "directory") / "backup.weights.h5"
        self._batches, self._fit = batches, batches.__samerun__()
        self._core = core_of(self._fit.loader)
        self._every_steps, self._on_change = every_steps, on_change

    def on_train_begin(self, logs: object = None) -> None:
        self._check()
        _gather(0)  # Waits for rank 0, which may still be writing for an earlier fit.
        note = self._read_note()
        if len(set(_gather(note["loader"]["step"] if note else -1))) > 1:
            raise ResumeError(
                f"The processes find different backups in {self._path.parent}. Pass a folder that "
                "they all share."
            )
        if note is None:
            return
        self._fit.loader.load_state_dict(note["loader"], on_change=self._on_change)
        model = self.model
        if model.optimizer is not None and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        model.load_weights(self._path)
        epoch = note["epoch"]
        if self._fit.steps_per_epoch is None and self._core.cursor.epoch != note["loader"]["epoch"]:
            epoch += 1  # on_change="next_epoch" has abandoned the rest of that epoch.
        compat.set_initial_epoch(model, epoch)

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        core, size = self._core, self._fit.steps_per_epoch
        self._epoch, self._trained, self._saved = epoch, 0, 0
        self._position = start = core.cursor.committed
        self._stop = start + size - start % size if size else core.schedule.epoch_stop(start)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        # A device may be fed ahead, and a last group of steps_per_execution may be short.
        positions = self._fit.positions
        self._trained = min(batch + 1, len(positions))
        self._position = positions[self._trained - 1]
        is_due = self._every_steps and self._trained - self._saved >= self._every_steps
        # The epoch's last step waits for validation, which a resume would otherwise leave out.
        if is_due and not self._is_epoch_over():
            self._save(self._epoch)
            self._saved = self._trained

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        if self._is_epoch_over() or not self.model.stop_training:
            self._position, epoch = self._core.cursor.committed, epoch + 1
        else:
            self._core.cursor.jump(self._position)
        self._save(epoch)

    def on_train_end(self, logs: object = None) -> None:
        compat.set_initial_epoch(self.model, None)

    def _is_epoch_over(self) -> bool:
        return self._core.order.skips.first_kept(self._position) >= self._stop

    def _check(self) -> None:
        call, model = compat.current_call(), self.model
        compat.check_initial_epoch(model)
        if call is not None and call.arguments.get("x") is not self._batches:
            raise ValueError("Backup was made with another input than fit's. Pass both the same.")
        if not model.built:
            raise ValueError("Backup needs a built model. Give it a keras.Input, or call build().")
        if self._core.order.kind == "stream" and self._fit.steps_per_epoch is None:
            raise ValueError(
                "Keras would take the length of a Stream's resumed epoch for that of all later "
                "ones. Pass Batches(loader, steps_per_epoch=...), or call the stream's .cache()."
            )
        if keras.backend.backend() == "torch" and model.steps_per_execution > 1:
            raise ValueError(
                "On torch, Keras fails on a resumed epoch if steps_per_execution is above 1. "
                "Leave it unset."
            )
        distribution = keras.distribution.distribution()
        is_model_parallel = isinstance(distribution, keras.distribution.ModelParallel)
        if is_model_parallel and World.detect().world_size > 1:
            raise ValueError(
                "Backup is written by one process, which under ModelParallel lacks some of the "
                "weights. Use DataParallel, or save loader.state_dict() in a sharded checkpoint."
            )

    def _read_note(self) -> _Note | None:
        if not exists(self._path):
            return None
        try:
            with h5py.File(self._path, "r") as file:
                note: _Note = json.loads(file.attrs[_ATTRIBUTE])
            version = note["version"]
        except (OSError, KeyError, ValueError) as error:
            raise ResumeError(
                f"{self._path} is not a backup that this samerun can read ({error}). Delete it to "
                "start over, or pass another folder."
            ) from None
        if version != _VERSION:
            raise ResumeError(
                f"{self._path} is a backup of version {version}, and this samerun reads version "
                f"{_VERSION}. Upgrade samerun."
            )
        return note

    def _save(self, epoch: int) -> None:
        model = self.model
        if World.detect().rank:
            if keras.backend.backend() == "jax":  # There, saving runs collectives.
                with tempfile.TemporaryDirectory() as scratch:
                    model.save_weights(Path(scratch) / self._path.name)
            return
        state = self._core.cursor.state_at(self._position)
        note: _Note = {"version": _VERSION, "epoch": epoch, "loader": state}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name("unfinished.weights.h5")  # Keras insists on the suffix.
        with atomic.replacing(self._path, draft=draft):
            model.save_weights(draft)
            with h5py.File(draft, "r+") as file:
                file.attrs[_ATTRIBUTE] = json.dumps(note)


def _gather(number: int) -> list[int]:
    """Return each process's number, where Keras trains on several."""
    backend = keras.backend.backend()
    if backend == "torch" and (dist := sys.modules["torch"].distributed).is_initialized():
        numbers = [0] * dist.get_world_size()
        dist.all_gather_object(numbers, number)
        return numbers
    if backend == "jax" and sys.modules["jax"].process_count() > 1:
        from jax.experimental import multihost_utils

        return list(multihost_utils.process_allgather(np.int32(number)).tolist())
    return [number]
