"""`samerun show RUN...`: one run's report or a table of several, from journals and folders.

`summary` reads a run. `report` and `table` put it in words, and `page` in HTML. For a
sweep, `sweep` takes over, with `ranking` and `sweep_page`.
"""

from __future__ import annotations

import argparse
import contextlib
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

_SWEEP_FILE = "sweep.jsonl"  # Not imported, so that showing a run loads nothing of sweeps.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", metavar="RUN", nargs="+", help="a run's folder or journal, or one sweep's folder")
    add("--json", action="store_true", help="print the report as JSON, no plot")
    add("--html", metavar="FILE", help="also write a page with the curves of all the runs")
    add("--table", metavar="FILE", help="also write a sweep's trials to a .csv or .parquet file")
    add("--optuna", metavar="FILE", help="also write a sweep's study to a SQLite file or a URL")


def run(args: argparse.Namespace) -> int:
    html = None if args.html is None else _checked_page(args.html)
    if folder := _sweep_folder(args):
        from samerun._cli.show.sweep import show_sweep

        show_sweep(folder, args)
        return 0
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


def _sweep_folder(args: argparse.Namespace) -> Path | None:
    """Return the folder of the sweep that the arguments name, if they name one."""
    sweep = None
    for text in args.paths:
        with contextlib.suppress(ValueError, OSError):  # Reading it as a run will tell.
            path = local_path(text, "RUN")
            log = path / _SWEEP_FILE if path.is_dir() else path
            sweep = log.parent if log.name == _SWEEP_FILE and log.is_file() else sweep
    if sweep and len(args.paths) > 1:
        raise ValueError(
            f"{sweep} is a sweep. Show it alone, or pass folders in {sweep / 'trials'}."
        )
    if not sweep and (args.table, args.optuna) != (None, None):
        raise ValueError(
            f"--table and --optuna export a sweep, but {args.paths[0]} holds no {_SWEEP_FILE}. "
            "Pass a sweep's folder. For a table of a run, call samerun.history."
        )
    return sweep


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
