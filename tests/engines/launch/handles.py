"""`handles.py ENGINE TRAINING_SCRIPT FOLDER`: holds two jobs of one engine at once.

It stops one, and resizes the other, a run of `training.py`, from 1 rank to 2 in its step 5.
"""

import json
import signal
import sys
import time
from pathlib import Path

from samerun._launch.engines import ENGINES
from samerun._launch.job import Job

IDLE = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (pathlib.Path(sys.argv[1], "saved").touch(), exit(143)))
pathlib.Path(sys.argv[1], "idle").touch()
time.sleep(900)
"""


def wait_until(condition, *handles):
    while not condition():
        assert all(handle.poll() is None for handle in handles)
        time.sleep(0.05)


def main(name, script, folder):
    (folder / "idle.py").write_text(IDLE)
    (folder / "orders.json").write_text(json.dumps({"pause_at": 5}))
    handler, kind = signal.getsignal(signal.SIGTERM), ENGINES[name]
    with kind(kind.Options()) as engine:
        training = engine.submit(Job((script, str(folder)), ranks=1, max_restarts=0))
        idle = engine.submit(Job((str(folder / "idle.py"), str(folder)), ranks=1))
        assert signal.getsignal(signal.SIGTERM) == handler

        wait_until((folder / "idle").exists, training, idle)
        wait_until((folder / "paused").exists, training, idle)
        wait_until(lambda: training.ranks == idle.ranks == 1, training, idle)
        try:
            training.resize(5000)
        except ValueError as error:
            print("refused:", error, flush=True)
        training.resize(2)
        idle.stop()
        assert (idle.wait(), (folder / "saved").exists()) == (143, True)
        assert training.wait() == 0


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
