"""A repeatable sweep's time over ordinary ASHA's, in simulation, and a real sweep to check that."""

import dataclasses
import math
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from samerun._sweep import log
from samerun._sweep.options import Options
from searching import sleeping
from searching.simulator import Repeatable, Script, ordinary_s, share_of_step

from measure import Figure
from pipelines.workloads import scratch_folder

SEEDS = 10


class Case(NamedTuple):
    """The rungs are at 100, 300, 900 and 2,700 steps, and each start or resize takes 12 s."""

    step_s: float = 1.0
    """The median over the trials, on one device."""
    spread: float = 2.0
    """The slowest trial's step over the fastest's."""
    micro_batches: int = 8
    exchange: float = 0.04
    """What each doubling of the ranks adds to a step, as a share of its time on one device."""
    trials_a_device: int = 8
    parallel: int | None = None
    """The repeatable sweep's, if it is not the number of devices."""

    def script(self):
        def loss(params, steps):  # The noise changes the order of the trials from rung to rung.
            return float(params["x"]) + random.Random(f"{params}{steps}").gauss(0, steps**-0.5)

        def step_s(params, ranks):
            share = share_of_step(self.micro_batches, ranks) + self.exchange * math.log2(ranks)
            return self.step_s * self.spread ** (float(params["size"]) - 0.5) * share

        return Script(loss, step_s, self.micro_batches, 12)


CASES = {
    "the base case": Case(),
    "equal step times": Case(spread=1),
    "step times 10 times apart": Case(spread=10),
    "32 trials a device": Case(trials_a_device=32),
    "steps of 0.1 s": Case(step_s=0.1),
    "a slow link": Case(exchange=0.2),
    "one micro-batch": Case(micro_batches=1),
    "--parallel 8": Case(parallel=8),
}


def figures():
    for name, case in CASES.items():
        for devices in (8, 32):
            ratios = time_ratios(case, devices)
            yield Figure(
                f"sweep over ordinary ASHA, {devices} devices, {name}",
                *(statistics.geometric_mean(ratios), "x", None, 1.0),
                f"{min(ratios):.2f} to {max(ratios):.2f} over {SEEDS} seeds",
            )
    yield real_sweep()


def time_ratios(case, devices, seeds=range(SEEDS)):
    ratios, script, trials = [], case.script(), case.trials_a_device * devices
    for seed in seeds:
        ranges = "x=0:1", "size=0:1"
        options = Options(ranges, "loss", False, "asha", trials, 100, 2700, seed, devices)
        ours = dataclasses.replace(options, parallel=case.parallel or devices)
        ratios.append(Repeatable(ours, script, devices).run() / ordinary_s(options, script))
    return ratios


def real_sweep():
    """Predict a sweep from its script's sleeps, and from two one-step sweeps before it."""
    one_s, two_s = (_sweep(f"--search=random --trials={n} --max-steps=1", 1)[0] for n in (1, 2))
    driver_s = 2 * one_s - two_s
    script = Script(
        lambda params, steps: sleeping.loss(float(params["x"]), steps),
        lambda params, ranks: (
            sleeping.micro_batch_s(float(params["x"])) * math.ceil(sleeping.MICRO_BATCHES / ranks)
        ),
        sleeping.MICRO_BATCHES,
        two_s - one_s - sleeping.MICRO_BATCHES * sleeping.micro_batch_s(0.5),
    )
    flags = "--search=asha --trials=9 --min-steps=20 --max-steps=180 --parallel=4"
    real_s, state, widths = _sweep(flags, 4)
    simulated = Repeatable(state.options, script, 4)
    predicted_s = driver_s + simulated.run()
    if simulated.state.trials != state.trials:
        raise RuntimeError("The real sweep's trials are not those of the simulated one.")
    if max(widths) == 1:
        raise RuntimeError("The real sweep has widened no trial, so it shows too little.")
    wide = [ranks for ranks in sorted(simulated.widths.elements()) if ranks > 1]
    return Figure(
        "the simulator's error on a real sweep",
        *(100 * abs(predicted_s / real_s - 1), "%", None, 10),
        f"predicted {predicted_s:.0f} s, real {real_s:.0f} s; wide starts: predicted {wide}, real "
        f"{[ranks for ranks in widths if ranks > 1]}; a start takes {script.start_s:.1f} s",
    )


def _sweep(flags, devices):
    """Return a real sweep's time, its state, and the ranks of each start."""
    with scratch_folder() as scratch:
        command = [sys.executable, "-m", "samerun", "sweep", scratch, "--param=x=0:1"]
        command += ["--minimize=score", *flags.split(), f"--devices={devices}", sleeping.__file__]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds, state = time.perf_counter() - start, log.read(Path(scratch)).state
        logs = "".join(log.trial_log(Path(scratch), t.number).read_text() for t in state.trials)
        return seconds, state, sorted(map(int, re.findall(r"sweep: on (\d+) rank", logs)))
