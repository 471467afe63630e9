"""`samerun launch`: makes a job of the command line, submits it, forwards signals, and waits."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import typing
from collections.abc import Callable

from samerun._launch.engines import ENGINES
from samerun._launch.job import Flag, Handle, Job, Nodes, at_least
from samerun._storage.paths import local_path

_RANKS_HELP = "ranks per node (default with --nodes or --on: the node's GPUs, or 1)"
_NODES_HELP = "the fewest and the most nodes to run on, or one number for both"
_SCRIPT_HELP = "a Python file; all that follows is passed to it unchanged"
_LIMITS_HELP = {
    "max_restarts": "how often to restart all ranks after a failure",
    "stop_timeout_s": "seconds that ranks get to save and exit after SIGTERM",
    "hang_timeout_s": "seconds until a rank that holds up a Run counts as hung; 0 for never",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--on ENGINE] [-n N] [--nodes MIN:MAX] [options] SCRIPT [ARGUMENT ...]"
    add = parser.add_argument
    add("--on", choices=ENGINES, help="where to run (default: local)")
    add("-n", dest="ranks", metavar="N", type=_for_argparse(at_least(1)), help=_RANKS_HELP)
    add("--nodes", metavar="MIN:MAX", type=_for_argparse(_nodes), help=_NODES_HELP)
    for field, help in _LIMITS_HELP.items():
        flag = Flag(help, "S" if field.endswith("_s") else "K", at_least(0))
        _add_flag(add, field, flag, getattr(Job, field))
    add("command", metavar="SCRIPT", nargs=argparse.REMAINDER, help=_SCRIPT_HELP)
    for name, kind in ENGINES.items():
        group = parser.add_argument_group(f"--on {name}", kind.summary)
        for field, flag in _flags_of(kind.Options).items():
            _add_flag(group.add_argument, field, flag, getattr(kind.Options, field))


def run(args: argparse.Namespace) -> int:
    if args.ranks is None and args.nodes is None and args.on is None:
        raise ValueError(
            "Without --nodes or --on, this is required: -n. Try: samerun launch -n 2 train.py"
        )
    name = args.on or "local"
    options = _engine_options(name, args)
    limits = {field: getattr(args, field) for field in _LIMITS_HELP}
    job = Job(_checked_command(args), args.ranks, args.nodes or Nodes(), **limits)
    handle: Handle | None = None

    def on_signal(number: int, _: object) -> None:
        if handle is None:  # Exit by an exception, so that the engine ends what it has started.
            sys.exit(128 + number)
        handle.forward(signal.Signals(number))

    with ENGINES[name](options) as engine, contextlib.ExitStack() as restore:
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
                restore.callback(signal.signal, number, signal.signal(number, on_signal))
        handle = engine.submit(job)
        return handle.wait()


def _flags_of(options: type) -> dict[str, Flag]:
    """Return the `Flag` of each field of an engine's options."""
    hints = typing.get_type_hints(options, include_extras=True)
    return {field: typing.get_args(hint)[1] for field, hint in hints.items()}


def _add_flag(add: Callable[..., object], field: str, flag: Flag, default: object) -> None:
    name, parse = "--" + field.replace("_", "-"), _for_argparse(flag.parse)
    if default is False:
        add(name, action="store_true", help=flag.help)
    elif default == ():
        add(name, metavar=flag.metavar, type=parse, action="append", default=[], help=flag.help)
    else:
        help = flag.help if default is None else f"{flag.help} (default: {default})"
        add(name, metavar=flag.metavar, type=parse, default=default, help=help)


def _for_argparse(parse: Callable[[str], object]) -> Callable[[str], object]:
    """Keep the message of a parser's ValueError, which argparse would replace with its own."""

    def parse_argument(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse_argument


def _engine_options(engine: str, args: argparse.Namespace) -> object:
    """Return the options of that engine. Refuse any that was given for another."""
    values = {}
    for owner, kind in ENGINES.items():
        for field in _flags_of(kind.Options):
            value = getattr(args, field)
            value = tuple(value) if isinstance(value, list) else value
            if owner == engine:
                values[field] = value
            elif value != getattr(kind.Options, field):
                raise ValueError(
                    f"--{field.replace('_', '-')} is an option of --on {owner}, but this job is "
                    f"--on {engine}. Remove it, or pass --on {owner}."
                )
    return ENGINES[engine].Options(**values)


def _checked_command(args: argparse.Namespace) -> tuple[str, ...]:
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
    return tuple(command)


def _nodes(text: str) -> Nodes:
    fewest, colon, most = text.partition(":")
    nodes = Nodes(*map(at_least(1), (fewest, most if colon else fewest)))
    if nodes.min > nodes.max:
        raise ValueError(f"MIN must not exceed MAX, as it does in {text!r}")
    return nodes
