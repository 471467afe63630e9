"""Run folders with made-up journals."""

import contextlib
from pathlib import Path

from samerun._journal import Journal, LogLine, StepLine


def write_run(folder, losses, *, ranks=None, logged=None, arguments=None, reason=None, parent=None):
    """`ranks` has the world size of each start, and `logged` the values, both by step."""
    ranks, fields = ranks or {0: 1}, {"until": len(losses), "start_from": parent}
    if arguments is not None:
        fields |= {"script": "train.py", "arguments": arguments}
    with contextlib.closing(Journal(folder)) as journal:
        journal.event("start", at_step=0, **fields)
        size = ranks[0]
        for step, loss in enumerate(losses):
            if step and step in ranks:
                journal.event("start", at_step=step, **fields)
                size = ranks[step]
            journal.step(StepLine(step, 0, loss, size, "", "", ""))
            journal.log(LogLine(step, (logged or {}).get(step, {})))
        journal.event("stop" if reason else "end", at_step=len(losses), reason=reason)
    return Path(folder)
