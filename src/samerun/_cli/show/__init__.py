"""`samerun show RUN...`: one run's report or a table of several, from journals and folders.

`summary` reads a run. `report` and `table` put it in words, and `page` in HTML.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from samerun import _journal
from samerun._cli.show import report, table
from samerun._cli.show.page import page
from samerun._cli.show.summary import Summary, summarise
from samerun._cli.show.terminal_plot import plot
from samerun._cli.terminal import print_json, print_lines, printable, problem_of
from samerun._html import page_path
from samerun._run_folder.history import Curve
from samerun._storage.paths import local_path

__all__ = ["add_arguments", "plot", "run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="RUN", nargs="+", help="a run's folder, or its journal")
    add("--json", action="store_true", help="print the report as JSON, no plot")
    add("--html", metavar="FILE", help="also write a page with the curves of all the runs")


def run(args: argparse.Namespace) -> int:
    if folder := _sweep_folder(args.paths):
        from samerun._cli.show import ranking
        from samerun._sweep.log import read

        log = read(folder)
        print_json(ranking.as_json(log, folder)) if args.json else print_lines(
            ranking.report(log, folder)
        )
        return 0
    html = None if args.html is None else _checked_page(args.html)
    runs, problems = [], []
    for path in args.paths:
        try:
            runs.append(summarise(local_path(path, "RUN")))
        except (ValueError, OSError) as error:
            problems.append(problem_of(error))
    if runs and html is not None:
        html.write_text(page(runs, problems), "utf-8")
    if runs:
        _print(runs, as_table=len(args.paths) > 1, as_json=args.json)
    for problem in problems:
        print(printable(f"samerun show: {problem}"), file=sys.stderr)
    return 2 if problems else 0


def _sweep_folder(paths: list[str]) -> Path | None:
    path = local_path(paths[0], "RUN")
    folder = path.parent if path.name == "sweep.jsonl" else path
    return folder if (folder / "sweep.jsonl").exists() else None


def _checked_page(text: str) -> Path:
    path = page_path(text, "--html")
    if path.suffix.lower() == Path(_journal.FILE_NAME).suffix:  # as in `--html */journal.jsonl`
        raise ValueError(f"--html would overwrite {path}. Name the page first: --html runs.html.")
    return path


def _print(runs: list[Summary], *, as_table: bool, as_json: bool) -> None:
    first = runs[0]
    if as_json:
        several = {"runs": [{"run": run.name, **run.as_json()} for run in runs]}
        print_json(several if as_table else first.as_json())
    elif as_table:
        # In a pipe, each run stays on one line.
        width = shutil.get_terminal_size(fallback=(sys.maxsize, 0)).columns
        print_lines(table.lines(table.columns(runs), width))
    else:
        print_lines(f"{label:13}{text}" for label, text in report.rows(first))
        width, encoding = shutil.get_terminal_size().columns, getattr(sys.stdout, "encoding", None)
        loss = first.curves.get("loss", Curve())
        if curve := plot(loss.steps, loss.values, width=width, encoding=encoding or "ascii"):
            print_lines(["", *curve])
