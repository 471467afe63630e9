"""`samerun cache`: what this user's cache holds, and clearing it."""

from __future__ import annotations

import argparse

from samerun._cli.terminal import print_json, print_lines
from samerun._errors import counted
from samerun._storage.cache.store import Cache
from samerun._storage.sizes import show_size

_KINDS = {"index": "indexes", "block": "blocks", "result": "results"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["clear"], help="remove every entry")
    parser.add_argument("--clear", action="store_true", help="the same as `clear`")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    cache = Cache.from_environment()
    entries, freed = cache.usage(), None
    if args.clear or args.action:
        cache.clear()
        before, entries = entries, cache.usage()
        kept = {entry.path for entry in entries}
        freed = sum(entry.size for entry in before if entry.path not in kept)
    by_kind = {name: [e.size for e in entries if e.kind == kind] for kind, name in _KINDS.items()}
    totals = {name: {"files": len(each), "bytes": sum(each)} for name, each in by_kind.items()}
    used = sum(entry.size for entry in entries)
    if args.json:
        sizes = {"bytes": used, "limit_bytes": cache.limit, "freed_bytes": freed}
        print_json({"folder": cache.folder, **sizes, **totals})
        return 0
    rows = {"Folder": cache.folder}
    if freed is not None:
        rows["Freed"] = show_size(freed)
    rows["Used"] = show_size(used)
    for name, total in totals.items():
        files = counted(total["files"], "file")
        rows[name.capitalize()] = f"{show_size(total['bytes'])} in {files}"
    rows["Limit"] = show_size(cache.limit)
    print_lines(f"{label:9}{text}" for label, text in rows.items())
    return 0
