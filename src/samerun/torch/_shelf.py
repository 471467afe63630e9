"""The checkpoints of one run: which is the newest good one, and how they come and go.

A checkpoint is written under a hidden name and appears by one rename. Old ones go only after that,
and by a rename too. So at any instant, every visible checkpoint is whole.
"""

from __future__ import annotations

import re
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from samerun._compat import exists
from samerun._errors import ResumeError
from samerun.torch import _checkpoint
from samerun.torch._ranks import Ranks

_NAME = re.compile(r"step-(\d{8,})")


class Found(NamedTuple):
    path: Path
    manifest: dict[str, Any]
    damaged: dict[str, str]
    """The newer checkpoints that were passed over, and what is wrong with each."""


class Shelf:
    """A run's `checkpoints` folder. Only the process that holds the run's lock may change it."""

    def __init__(self, run_folder: Path, keep: int) -> None:
        self._folder, self._keep = run_folder / "checkpoints", keep

    def newest(self) -> Found | None:
        """Return the newest checkpoint that passes its checksums, or None if there is none."""
        damaged: dict[str, str] = {}
        for path in reversed(self._paths()):
            try:
                return Found(path, _checkpoint.verify(path), damaged)
            except _checkpoint.DamagedError as damage:
                damaged[path.name] = str(damage)
        if damaged:
            raise ResumeError(
                f"Every checkpoint in {self._folder} is damaged ({describe(damaged)}). Restore one "
                "from a backup, or move that folder away to train from the start."
            )
        return None

    def set_aside(self, name: str) -> None:
        """Keep a damaged checkpoint for inspection, under a name that no run will look at."""
        (self._folder / name).rename(self._folder / f"damaged-{name}-{uuid.uuid4().hex[:6]}")

    def add(
        self,
        writers: Ranks,
        step: int,
        structure: bytes,
        pieces: dict[str, _checkpoint.Piece],
        facts: dict[str, Any],
    ) -> None:
        """Save the checkpoint that continues at `step`, together. A failure changes nothing."""
        path, call = self._folder / f"step-{step:08d}", f"the checkpoint at step {step}"

        def begin() -> str:
            self._folder.mkdir(exist_ok=True)
            self._sweep()
            (draft := self._hidden_path()).mkdir()
            return draft.name

        def publish() -> None:
            _checkpoint.finish(draft, writers.size, structure, {"step": step, **facts})
            draft.rename(path)
            _checkpoint.sync_folder(self._folder)
            for old in self._paths()[: -self._keep]:
                old.rename(self._hidden_path())

        try:
            draft = self._folder / writers.first(call, begin)
            writers.each(call, lambda: _checkpoint.write_pieces(draft, writers.rank, pieces))
            writers.first(call, publish)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write the checkpoint {path}: {error.strerror or error}. Earlier ones are "
                "intact. Make room or repair the folder, then start again to continue from them.",
            ) from error
        finally:
            if writers.rank == 0:
                self._sweep()

    def _paths(self) -> list[Path]:
        entries = self._folder.iterdir() if exists(self._folder) else ()
        numbered = [(int(m[1]), path) for path in entries if (m := _NAME.fullmatch(path.name))]
        return [path for _, path in sorted(numbered)]

    def _hidden_path(self) -> Path:
        return self._folder / f".partial-{uuid.uuid4().hex}"

    def _sweep(self) -> None:
        """Delete drafts and discarded checkpoints, those of a killed run too."""
        for path in list(self._folder.glob(".partial-*")):
            shutil.rmtree(path, ignore_errors=True)


def describe(damaged: dict[str, str]) -> str:
    return "; ".join(f"in {name}, {damage}" for name, damage in damaged.items())
