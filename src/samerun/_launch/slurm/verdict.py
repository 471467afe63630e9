"""What an srun step came to, for the batch script: 0 finished, 143 stopped, 1 failed."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from samerun._launch.supervise.attempt import STOPPED, Exit, say
from samerun._launch.supervise.rank_process import blame, first_failure


def _main() -> int:
    records, status, restarts, max_restarts, stop = sys.argv[1:]
    exits = [Exit(*json.loads(path.read_text())) for path in Path(records).glob("*.json")]
    if failure := first_failure(exits):
        say(blame(failure, int(restarts), int(max_restarts), is_stopping=bool(stop)))
    elif status == "0":
        return STOPPED if exits else 0
    elif not stop:
        say(
            f"srun failed with exit code {status}, and no rank left an error "
            f"(try {int(restarts) + 1} of {int(max_restarts) + 1}). See srun's messages above."
        )
    return STOPPED if stop else 1


if __name__ == "__main__":
    sys.exit(_main())
