"""One run in words: the labelled lines that `samerun show RUN` prints."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterable, Iterator

from samerun._cli.show.summary import Summary
from samerun._cli.terminal import step_range
from samerun._errors import counted

_LABELS = {"tf32": "reduced float32 precision:", "warn_only": "nondeterministic kernels only warn:"}


def rows(run: Summary) -> Iterator[tuple[str, str]]:
    yield "Run", run.name
    if run.command:
        yield "Command", shlex.join(run.command)
    unit = "round" if run.has_rounds else "step"
    done = counted(run.at_step, unit)
    if run.until:
        percent = 100 * run.at_step // run.until
        done = f"{run.at_step:,} of {counted(run.until, unit)} ({percent}%)"
    yield "Progress", f"{done}, {state(run)}"
    if loss := run.curves.get("loss"):
        epoch = "" if run.has_rounds else f", in epoch {run.epoch}"
        yield "Last loss", f"{loss.values[-1]:.6g}{epoch}"
    yield from _under("Metrics", (_metric(run, name) for name in run.curves if name != "loss"))
    if run.time is not None:
        yield "Last write", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(run.time))
    yield "Restarts", str(len(run.restarts))
    yield from _under("World size", map(_span, run.world_sizes))
    if run.conditions:
        named = [f"{_LABELS.get(key, key)} {value}" for key, value in run.conditions.items()]
        yield "Conditions", "; ".join(named)
    if run.checkpoints is not None:
        yield "Checkpoints", ", ".join([*map(str, run.checkpoints), *named_steps(run)]) or "none"
    yield from _under("Notes", (f"step {note['at_step']}: {note['text']}" for note in run.notes))


def state(run: Summary) -> str:
    if run.state == "unfinished":
        return "running or killed"
    return "stopped by run.stop()" if run.is_stopped_by_script else run.state


def named_steps(run: Summary) -> list[str]:
    return [f"{name} at {step}" for name, step in run.named_checkpoints.items()]


def _metric(run: Summary, name: str) -> str:
    step, value = run.curves[name].steps[-1], run.curves[name].values[-1]
    return f"{name} {value:.6g}" + (f", at step {step}" if step != run.at_step - 1 else "")


def _span(span: dict[str, int]) -> str:
    return f"{span['world_size']} at {step_range(span['first_step'], span['last_step'])}"


def _under(label: str, texts: Iterable[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, text) for index, text in enumerate(texts))
