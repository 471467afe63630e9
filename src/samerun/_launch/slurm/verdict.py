"""Asks the restart policy, for the batch script, what follows an srun step.

    python -m samerun._launch.slurm.verdict RECORDS SRUN_STATUS RESTARTS MAX_RESTARTS STOP

It exits 0 if the job has finished, 143 if it has stopped, 75 if its ranks are to start again, and
76 if it has failed for good. Scripts of earlier releases count restarts on 75 and 76 alike.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from samerun._launch.job import say
from samerun._launch.policy import STOPPED, AttemptOutcome, RestartCounts, decide, first_failure
from samerun._launch.supervise.rank_process import Exit


def recorded_outcomes(records: str) -> list[AttemptOutcome]:
    """Read how the ranks of a step ended. In a batch job, one that finished leaves no record."""
    exits = [Exit(*json.loads(path.read_text())) for path in Path(records).glob("*.json")]
    return [end.outcome() for end in sorted(exits)]


def main(records: str, status: str, restarts: str, max_restarts: str, stop: str) -> int:
    outcomes = recorded_outcomes(records)
    has_srun_failed = status != "0" and not first_failure(outcomes)
    if has_srun_failed:
        outcomes.append(AttemptOutcome("failed"))
    counts = RestartCounts(failures=int(restarts), in_a_row=int(restarts))
    exit_code, message, _ = decide(outcomes, counts, int(max_restarts), is_stopping=bool(stop))
    if not has_srun_failed:
        say(message)
    elif not stop:
        say(
            f"srun failed with exit code {status}, and no rank left an error "
            f"(try {int(restarts) + 1} of {int(max_restarts) + 1}). See srun's messages above."
        )
    # A save that fails at the time limit must not keep the job from being requeued.
    return {0: 0, STOPPED: STOPPED, None: 75, 1: STOPPED if stop else 76}[exit_code]


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
