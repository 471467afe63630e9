"""`samerun demo`: trains one job three ways, in real processes, and compares the weights."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

from samerun import _demo
from samerun._cli.terminal import printable
from samerun._storage.paths import local_path

_SCRIPT = Path(_demo.__file__).with_name("train.py")
_LEAST_BYTES = _demo.GLOBAL_BATCH_SIZE * _demo.WINDOW
_MOST_BYTES = 64 << 20
_LEAST_STEPS = 4


class _TrainingFailedError(Exception):
    """A training process did not end as planned."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text", metavar="FILE", help="the text to learn (default: Python's own help pages)"
    )
    parser.add_argument(
        "--steps", metavar="N", type=int, default=120, help="steps to train (default: %(default)s)"
    )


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
            plain, exact, ddp = _three_ways(_DemoTrainer(Path(scratch), args.steps))
    except _TrainingFailedError as failure:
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


def _three_ways(trainer: _DemoTrainer) -> tuple[str, str, str]:
    _say("\n1. A plain loop in one process")
    plain = trainer.train("plain", ranks=None)
    _say("\n2. samerun on 2 ranks")
    trainer.train("exact", ranks=2, kill_at=trainer.steps // 2)
    _say("   Starting again, on 3 ranks, from the last checkpoint")
    exact = trainer.train("exact", ranks=3)
    _say("\n3. Stock DDP on 2 ranks, with the same batches and dropout")
    return plain, exact, trainer.train("ddp", ranks=2)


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


class _DemoTrainer:
    """Starts the training script and shows what it reports."""

    def __init__(self, scratch: Path, steps: int) -> None:
        self._scratch, self.steps = scratch, steps

    def train(self, way: str, *, ranks: int | None, kill_at: int | None = None) -> str:
        """Return the digest of the weights; with `kill_at`, nothing."""
        command = [_SCRIPT, way, self._scratch / "text.bin", self._scratch / "run", self.steps]
        if ranks is not None:
            command = ["-m", "samerun", "launch", "-n", ranks, "--max-restarts", 0, *command]
        if kill_at is not None:
            command += ["--kill-at", kill_at]
        with tempfile.TemporaryFile() as log:
            code, seen = self._watch([sys.executable, "-P", *map(str, command)], log)
            if kill_at is None and code == 0 and "digest" in seen:
                return str(seen["digest"])
            if kill_at is not None and "killed" in seen:
                return ""
            log.seek(0)
            output = log.read().decode(errors="replace")
        raise _TrainingFailedError(
            f"{output}samerun demo: that run ended early, with exit code {code}."
        )

    def _watch(self, command: list[str], log: IO[bytes]) -> tuple[int, dict[str, Any]]:
        seen: dict[str, Any] = {}
        # On the CPU, because the demo must run on any machine and three ranks need three GPUs.
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log
        ) as process:
            try:
                for line in process.stdout or ():
                    if line.startswith(b'{"'):
                        report = json.loads(line)
                        self._show(report, is_first="step" not in seen)
                        seen.update(report)
            except BaseException:
                process.send_signal(signal.SIGINT)
                process.wait()
                raise
        if "killed" in seen:
            _say(
                f"   Rank 1 (process {seen['pid']}) was killed by SIGKILL at step {seen['killed']}"
            )
        return process.returncode, seen

    def _show(self, report: dict[str, Any], *, is_first: bool) -> None:
        if "step" not in report:
            return
        done = report["step"] + 1
        line = f"   step {done:>{len(str(self.steps))}}/{self.steps}  loss {report['loss']:.8f}"
        if is_first or done == self.steps or done % max(1, self.steps // 6) == 0:
            _say(line)
        elif sys.stdout.isatty():
            print(line, end="\r", flush=True)


def _say(line: str) -> None:
    erase_progress = "\x1b[K" if sys.stdout.isatty() else ""
    print(erase_progress + line, flush=True)
