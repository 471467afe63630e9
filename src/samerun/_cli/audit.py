"""`samerun audit FILE.py:FUNCTION`: checks anyone's loader on real ranks and workers."""

from __future__ import annotations

import argparse
import dataclasses
import sys

from samerun._audit.run import AuditError, audit
from samerun._cli.terminal import print_json, print_lines, printable
from samerun._storage.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("function", metavar="FILE.py:FUNCTION", help="takes `workers`, and returns the loader")
    add("--ranks", metavar="N", type=int, default=2, help="processes (default: %(default)s)")
    add("--workers", metavar="K", type=int, default=2, help="for each rank (default: %(default)s)")
    add("--key", metavar="COLUMN", help="the column's name or tuple's index that names a sample")
    add("--max-steps", metavar="N", type=int, help="cut each epoch short after this many steps")
    help = "seconds for each of the three launches (default: %(default)s)"
    add("--timeout-s", "--timeout", metavar="S", type=float, default=90, help=help)
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", metavar="PATH", help="also write the report as a page, with a picture")


def run(args: argparse.Namespace) -> int:
    names = "ranks", "workers", "key", "max_steps", "timeout_s"
    options = {name: getattr(args, name) for name in names}
    html = None if args.html is None else local_path(args.html, "--html")
    try:
        report = audit(args.function, html=html, progress=_show_progress, **options)
    except AuditError as error:
        for line in f"samerun audit: {error}".split("\n"):
            print(printable(line), file=sys.stderr)
        return 2
    if args.json:
        print_json(dataclasses.asdict(report))
    else:
        print_lines(str(report).split("\n"))
    return int(bool(report.findings))


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"{text}...", file=sys.stderr)
