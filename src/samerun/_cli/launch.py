"""`samerun launch -n N script.py`: checks the command line and hands the job to a launcher."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable

from samerun._launch import Job
from samerun._launch.local import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n N [options] SCRIPT [ARGUMENT ...]"
    parser.add_argument(
        "-n", dest="ranks", metavar="N", type=_at_least(1), required=True, help="number of ranks"
    )
    parser.add_argument(
        "--max-restarts",
        metavar="K",
        type=_at_least(0),
        default=3,
        help="how often to restart all ranks after a failure (default: %(default)s)",
    )
    parser.add_argument(
        "--stop-timeout-s",
        metavar="S",
        type=_at_least(0),
        default=600,
        help="seconds that ranks get to save and exit after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "command",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python file; all that follows is passed to it unchanged",
    )


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError(f"No script was given. Try: samerun launch -n {args.ranks} train.py")
    script, *arguments = command
    if not os.path.isfile(script):
        problem = "is not a file" if os.path.exists(script) else "does not exist"
        raise ValueError(
            f"The script {script!r} {problem}. Pass a Python file, with no `python` before it."
        )
    if not os.access(script, os.R_OK):
        raise ValueError(f"The script {script!r} cannot be read. Check its permissions.")
    return launch(Job(script, tuple(arguments), args.ranks, args.max_restarts, args.stop_timeout_s))


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) < 1 << 31:
            raise argparse.ArgumentTypeError(
                f"pass a whole number, {minimum} or more, not {text!r}"
            )
        return int(text)

    return parse
