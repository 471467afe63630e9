"""The same training run on any number of workers.

Importing this package loads no framework and starts nothing. PyTorch's part is `samerun.torch`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from samerun._dataset.dataset import Dataset, concat, tokens
from samerun._dataset.mix import Mix
from samerun._dataset.read import read
from samerun._dataset.stream import Stream
from samerun._errors import ResumeError, SampleError
from samerun._loader.loader import Loader
from samerun._loader.step import MicroBatch, Step
from samerun._run_folder.history import history
from samerun._samples.global_rng import seed_all
from samerun._samples.sample_rng import rng
from samerun._world import World

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable
    from typing import Any

    from samerun._audit.report import Report

__version__ = "0.1.0"

__all__ = [
    "Dataset",
    "Loader",
    "MicroBatch",
    "Mix",
    "ResumeError",
    "SampleError",
    "Step",
    "Stream",
    "World",
    "audit",
    "concat",
    "history",
    "read",
    "rng",
    "seed_all",
    "tokens",
]


def audit(
    function: str | Callable[..., Iterable[Any]],
    *,
    ranks: int = 2,
    workers: int = 2,
    key: str | int | None = None,
    max_steps: int | None = None,
    timeout_s: float = 90,
    html: str | os.PathLike[str] | None = None,
) -> Report:
    """Check any loader in real processes, as `samerun audit` does.

    In a test: `report = samerun.audit(make_loader)`, then `assert not report.findings, report`.

    Args:
        function: Takes `workers` and returns an iterable of batches. Or "FILE.py:FUNCTION".
        ranks: The number of processes.
        workers: What the function is called with.
        key: The column's name or tuple's index that identifies a sample under augmentation.
        max_steps: Cuts each epoch short. Nothing is then claimed about missing samples.
        timeout_s: Seconds for each of the three launches.
        html: Where to write the report as a page.

    Raises:
        RuntimeError: The loader failed or hung. The message holds its traceback.
    """
    # The audit stands above the layers that `import samerun` loads, so it is loaded only now.
    report: Report = importlib.import_module("samerun._audit.run").audit(
        function,
        ranks=ranks,
        workers=workers,
        key=key,
        max_steps=max_steps,
        timeout_s=timeout_s,
        html=html,
    )
    return report
