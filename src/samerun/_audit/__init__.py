"""The audit of anyone's loader: run it in real processes, and compare what came out.

`launch` starts the ranks, whose program is `record`. `rows`, `frameworks` and `probe` turn what a
loader yields into a `trace` of digests. From there on all is pure: `evidence` decides what a sample
is, `coverage`, `randomness` and `order` make the findings, and `report` and `page` show them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samerun._audit.report import Report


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
    from samerun._audit import run  # Only now, to keep `import samerun` light.

    return run.audit(
        function,
        ranks=ranks,
        workers=workers,
        key=key,
        max_steps=max_steps,
        timeout_s=timeout_s,
        html=html,
    )
