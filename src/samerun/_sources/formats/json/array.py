"""JSON files: each object of a top-level array is a row, read in place like a line of JSON Lines.

Many files with this extension are JSON Lines, so both formats go by what a file holds.
"""

from __future__ import annotations

import re

from samerun._sources.files.encodings import head_text
from samerun._sources.files.options import Options
from samerun._sources.files.records import RecordSource
from samerun._sources.formats.json.jsonl import JsonLines
from samerun._storage.cache.store import Cache
from samerun._storage.file import File

_FIRST_KEY = re.compile(r'\s*(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')


class Json(JsonLines):
    name = "json"

    @classmethod
    def recognises(cls, head: bytes) -> bool:
        return bool(_FIRST_KEY.match(head_text(head) or ""))


def open_files(files: list[File], options: Options, cache: Cache) -> RecordSource:
    return Json(options).open(files, cache)
