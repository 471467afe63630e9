"""Writing and reading a run's `journal.jsonl`, a stored format (docs/reference/journal.md).

Each line is one strict JSON object: a step, logged values or an event. The first line is a "start"
event, which names the format, and step numbers never go down. A line costs one `write`, so a kill
can tear only the last one. Nothing here holds the whole file in memory. `read_all` yields the lines
one by one, and `read_batches` is for those who need all of a long journal.
"""

from samerun._journal.batches import Batch, read_batches, step_line
from samerun._journal.lines import (
    FILE_NAME,
    MAX_NAME_LENGTH,
    OWN_NAMES,
    Event,
    EventFields,
    LogLine,
    StepLine,
    encode_float,
)
from samerun._journal.reader import find, last_steps, read_all, read_rounds
from samerun._journal.writer import Journal

__all__ = [
    "FILE_NAME",
    "MAX_NAME_LENGTH",
    "OWN_NAMES",
    "Batch",
    "Event",
    "EventFields",
    "Journal",
    "LogLine",
    "StepLine",
    "encode_float",
    "find",
    "last_steps",
    "read_all",
    "read_batches",
    "read_rounds",
    "step_line",
]
