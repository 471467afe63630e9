"""The list of the checkpoints that a framework's trainer has written for a run.

They have the framework's format, and lie where the script wants them. The list lets the launchers
see a run's progress, and lets a restarted script go on. Writing needs the folder's lock.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from samerun._errors import ResumeError
from samerun._storage.atomic import replacing
from samerun._storage.network_fs import revalidate

FILE_NAME = "trainer-checkpoints.json"
FORMAT = 1


class Listed(NamedTuple):
    step: int
    path: str
    """Relative to the run's folder, so that the folder can be moved."""
    last_file: str
    """In a checkpoint that is a folder: the file that is written last."""


@dataclass
class TrainerCheckpoints:
    run_id: str
    command: str
    """A digest of the command line, and of how many runs it had made in the folder by then."""
    script: str
    """A digest of the script's text."""
    is_finished: bool = False
    listed: list[Listed] = field(default_factory=list)
    """In the order in which they were written."""

    @classmethod
    def read(cls, folder: Path) -> TrainerCheckpoints | None:
        revalidate(path := folder / FILE_NAME)
        try:
            fields = json.loads(path.read_text())
            if fields.pop("format") > FORMAT:
                raise ResumeError(f"A newer samerun has written {path}. Upgrade samerun.")
            return cls(**fields | {"listed": [Listed(*each) for each in fields["listed"]]})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ResumeError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError):
            raise ResumeError(
                f"{path} is damaged. Delete it, and give the trainer the checkpoint to resume from."
            ) from None

    def write(self, folder: Path) -> None:
        with replacing(folder / FILE_NAME) as draft:
            draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}))

    def add(self, folder: Path, step: int, path: Path, last_file: str) -> None:
        new = Listed(step, os.path.relpath(path.parent.resolve() / path.name, folder), last_file)
        self.listed = [each for each in self.complete(folder) if each.path != new.path] + [new]
        self.write(folder)

    def complete(self, folder: Path) -> list[Listed]:
        """Return those that have been written to their end, and not deleted since."""
        return [each for each in self.listed if (folder / each.path / each.last_file).exists()]


def steps(folder: Path) -> list[int]:
    """Return the steps that have a trainer's checkpoint, for an onlooker."""
    with contextlib.suppress(ResumeError, OSError):
        if found := TrainerCheckpoints.read(folder):
            return [each.step for each in found.complete(folder)]
    return []


def delete(folder: Path) -> None:
    """Delete the listed checkpoints that lie inside the run's folder."""
    with contextlib.suppress(ResumeError, OSError):
        found = TrainerCheckpoints.read(folder)
        for each in found.complete(folder) if found else ():
            if not each.path.startswith(os.pardir):
                (folder / each.path / each.last_file).unlink()
                shutil.rmtree(folder / each.path, ignore_errors=True)
