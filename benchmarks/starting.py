"""Importing, and the first batch of `for batch` over 10^12 samples, each in a new process."""

import json
import statistics
import subprocess
import sys
import time

LOADER = {"global_batch_size": 1024, "shuffle": True, "seed": 7}
SAMPLES = 10**12


def figures():
    from measure import Figure

    def median(what, key):
        return statistics.median(trial[key] for trial in trials[what])

    trials = {"first batch": [], "resume": []}
    for trial in range(1, 8):
        trials["first batch"].append(child(0))
        trials["resume"].append(child(trial * 333_333_333))
    yield Figure("import samerun", median("resume", "import_s"), "s", at_most=0.3)
    for what in trials:
        yield Figure(f"{what} of 10^12 samples, time", median(what, "s"), "s", at_most=0.1)
        whole = f"the whole process: {median(what, 'whole_mb'):.0f} MB"
        yield Figure(f"{what} of 10^12 samples, memory", median(what, "mb"), "MB", None, 50, whole)


def child(step):
    import samerun as sr
    from samerun._loader.loader import core_of

    cursor = core_of(sr.Loader(range(SAMPLES), **LOADER)).cursor
    state = cursor.state_at(step) if step else None
    return json.loads(subprocess.check_output([sys.executable, __file__, json.dumps(state)]))


def peak_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1000


def main(state):
    start = time.perf_counter()
    import samerun as sr

    imported, before_mb = time.perf_counter(), peak_mb()
    ready = time.perf_counter()
    loader = sr.Loader(range(SAMPLES), **LOADER)
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    times = {"import_s": imported - start, "s": time.perf_counter() - ready}
    print(json.dumps({**times, "mb": peak_mb() - before_mb, "whole_mb": peak_mb()}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
