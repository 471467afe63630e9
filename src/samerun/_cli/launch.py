"""`samerun launch`: checks the command line and hands the job to an engine."""

from __future__ import annotations

import argparse
import importlib
import os
from types import ModuleType

from samerun._launch.job import ENGINES, Job, Nodes, at_least
from samerun._storage.paths import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--on ENGINE] [-n N] [--nodes MIN:MAX] [options] SCRIPT [ARGUMENT ...]"
    _add_job_arguments(parser)
    owners: dict[argparse.Action, str] = {}
    for name, summary in ENGINES.items():
        group = parser.add_argument_group(f"--on {name}", summary)
        _engine(name).add_arguments(group)
        owners |= dict.fromkeys(group._group_actions, name)
    parser.set_defaults(flag_owners=owners)


def _add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--on", choices=ENGINES, help="where to run (default: local)")
    parser.add_argument(
        "-n",
        dest="ranks",
        metavar="N",
        type=at_least(1),
        help="ranks per node (default with --nodes or --on: the node's GPUs, or 1)",
    )
    parser.add_argument(
        "--nodes",
        metavar="MIN:MAX",
        type=_nodes,
        help="the fewest and the most nodes to run on, or one number for both",
    )
    parser.add_argument(
        "--max-restarts",
        metavar="K",
        type=at_least(0),
        default=3,
        help="how often to restart all ranks after a failure (default: %(default)s)",
    )
    parser.add_argument(
        "--stop-timeout-s",
        metavar="S",
        type=at_least(0),
        default=600,
        help="seconds that ranks get to save and exit after SIGTERM (default: %(default)s)",
    )
    parser.add_argument(
        "--hang-timeout-s",
        metavar="S",
        type=at_least(0),
        default=1500,
        help="seconds until a rank that holds up a Run counts as hung; 0 for never "
        "(default: %(default)s)",
    )
    parser.add_argument(
        "command",
        metavar="SCRIPT",
        nargs=argparse.REMAINDER,
        help="a Python file; all that follows is passed to it unchanged",
    )


def run(args: argparse.Namespace) -> int:
    if args.ranks is None and args.nodes is None and args.on is None:
        raise ValueError(
            "Without --nodes or --on, this is required: -n. Try: samerun launch -n 2 train.py"
        )
    engine = args.on or "local"
    for flag, owner in args.flag_owners.items():
        if owner != engine and getattr(args, flag.dest, flag.default) != flag.default:
            raise ValueError(
                f"{flag.option_strings[-1]} is an option of --on {owner}, but this job is "
                f"--on {engine}. Remove it, or pass --on {owner}."
            )
    script, *arguments = _checked_command(args)
    job = Job(
        script=script,
        arguments=tuple(arguments),
        ranks=args.ranks,
        nodes=args.nodes or Nodes(1, 1),
        max_restarts=args.max_restarts,
        stop_timeout_s=args.stop_timeout_s,
        hang_timeout_s=args.hang_timeout_s,
    )
    code: int = _engine(engine).launch(job, args)
    return code


def _engine(name: str) -> ModuleType:
    return importlib.import_module(f"samerun._launch.{name}.engine")


def _checked_command(args: argparse.Namespace) -> list[str]:
    command: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise ValueError(f"No script was given. Try: samerun launch -n {args.ranks or 2} train.py")
    script = command[0]
    if not os.path.isfile(script):
        local_path(script, "The script")
        problem = "is not a file" if os.path.exists(script) else "does not exist"
        raise ValueError(
            f"The script {script!r} {problem}. Pass a Python file, with no `python` before it."
        )
    if not os.access(script, os.R_OK):
        raise ValueError(f"The script {script!r} cannot be read. Check its permissions.")
    return command


def _nodes(text: str) -> Nodes:
    fewest, colon, most = text.partition(":")
    nodes = Nodes(*map(at_least(1), (fewest, most if colon else fewest)))
    if nodes.min > nodes.max:
        raise argparse.ArgumentTypeError(f"MIN must not exceed MAX, as it does in {text!r}")
    return nodes
