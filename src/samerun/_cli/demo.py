"""`samerun demo`: trains one job three ways, in real processes, and compares the weights."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from samerun import _demo
from samerun._cli.terminal import printable
from samerun._storage.paths import local_path

_SCRIPT = Path(_demo.__file__).with_name("train.py")
_LEAST_BYTES = _demo.GLOBAL_BATCH_SIZE * _demo.WINDOW
_MOST_BYTES = 64 << 20
_LEAST_STEPS = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", metavar="FILE", help="the text to learn (default: Python's own help pages)")
    add("--steps", metavar="N", type=int, default=120, help="steps to train (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    if args.steps < _LEAST_STEPS:
        raise ValueError(f"--steps {args.steps} is too few. Pass {_LEAST_STEPS} or more.")
    name, text = _text(args.text)
    for module in ("torch", "safetensors", "xxhash"):
        if importlib.util.find_spec(module) is None:
            raise ModuleNotFoundError(name=module)
    started = time.monotonic()
    _say(f"Training a small GPT on {printable(name)} ({len(text):,} bytes), three ways.")
    # SIGTERM raises, as Ctrl-C does, so that the training processes and the scratch folder go too.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="samerun-demo-") as scratch:
            Path(scratch, "text.bin").write_bytes(text)
            plain, exact, ddp = _three_ways(partial(_train, Path(scratch), args.steps))
    except ChildProcessError as failure:
        print(f"\n{failure}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    _say(f"\nSHA-256 of the weights after {args.steps} steps ({time.monotonic() - started:.0f} s)")
    _say(f"  plain loop, 1 process       {plain}")
    for label, digest in (("samerun, 2 ranks, kill, 3", exact), ("stock DDP, 2 ranks", ddp)):
        _say(f"  {label:<26}  {digest}  {'same' if digest == plain else 'differs'}")
    if exact != plain:
        _say("\nFAILED: samerun's weights are not the plain loop's.")
        return 1
    _say("\nsamerun's weights are the plain loop's, bit for bit.")
    return 0


def _three_ways(train: Callable[..., str]) -> tuple[str, str, str]:
    _say("\n1. A plain loop in one process")
    plain = train("plain", ranks=None)
    _say("\n2. samerun on 2 ranks")
    train("exact", ranks=2, kill=True)
    _say("   Starting again, on 3 ranks, from the last checkpoint")
    exact = train("exact", ranks=3)
    _say("\n3. Stock DDP on 2 ranks, with the same batches and dropout")
    return plain, exact, train("ddp", ranks=2)


def _text(path: str | None) -> tuple[str, bytes]:
    if path is None:
        from pydoc_data.topics import topics

        return "Python's help pages", "\n".join(topics.values()).encode()
    with open(local_path(path, "--text"), "rb") as file:
        text = file.read(_MOST_BYTES)
    if len(text) < _LEAST_BYTES:
        raise ValueError(
            f"{path} has {len(text):,} bytes, less than the {_LEAST_BYTES:,} of one batch. "
            "Pass a longer text."
        )
    return (f"the start of {path}" if len(text) == _MOST_BYTES else path), text


def _train(scratch: Path, steps: int, way: str, *, ranks: int | None, kill: bool = False) -> str:
    """Run the training script and return the digest of its weights, or have it killed half way."""
    command = [_SCRIPT, way, scratch / "text.bin", scratch / "run", steps]
    if ranks is not None:
        command = ["-m", "samerun", "launch", "-n", ranks, "--max-restarts", 0, *command]
    if kill:
        command += ["--kill-at", steps // 2]
    words = [sys.executable, "-P", *map(str, command)]
    # On the CPU, because the demo must run on any machine and three ranks need three GPUs.
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    with (
        open(scratch / "log", "wb") as log,
        Popen(words, env=variables, stdin=DEVNULL, stdout=PIPE, stderr=log) as process,
    ):
        try:
            seen = _show_reports(process.stdout or (), steps)
        except BaseException:
            process.send_signal(signal.SIGINT)
            process.wait()
            raise
    if kill and "killed" in seen:
        _say(f"   Rank 1 (process {seen['pid']}) was killed by SIGKILL at step {seen['killed']}")
        return ""
    if not kill and process.returncode == 0 and "digest" in seen:
        return str(seen["digest"])
    output = (scratch / "log").read_bytes().decode(errors="replace")
    ending = f"samerun demo: that run ended early, with exit code {process.returncode}."
    raise ChildProcessError(output + ending)


def _show_reports(lines: Iterable[bytes], steps: int) -> dict[str, object]:
    """Show the losses that the script reports as JSON, and return the last value of each field."""
    seen: dict[str, object] = {}
    for report in (json.loads(line) for line in lines if line.startswith(b'{"')):
        if "step" in report:
            done = report["step"] + 1
            text = f"   step {done:>{len(str(steps))}}/{steps}  loss {report['loss']:.8f}"
            if "step" not in seen or done == steps or done % max(1, steps // 6) == 0:
                _say(text)
            elif sys.stdout.isatty():
                print(text, end="\r", flush=True)
        seen.update(report)
    return seen


def _say(line: str) -> None:
    erase_progress = "\x1b[K" if sys.stdout.isatty() else ""
    print(erase_progress + line, flush=True)
