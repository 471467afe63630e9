"""A progress line for slow preparation, such as indexing files.

The line appears only on a terminal, on rank 0, once the work has lasted a second, and is erased at
the end. Quicker work never imports tqdm.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from samerun._storage.cache import inputs
from samerun._world import World

DELAY_S = 1.0
_REFRESH_S = 0.2


def is_wanted() -> bool:
    """Say whether stderr is a terminal, and progress has not been turned off."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal and os.environ.get("SAMERUN_PROGRESS") != "0"


@contextlib.contextmanager
def progress_line(describe: Callable[[], str]) -> Iterator[None]:
    """Show what `describe` returns while the block runs. Another thread calls it."""
    if not is_wanted() or not _is_rank_0():
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_show, args=(describe, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@inputs.unwatched()  # Importing tqdm lists the folders of `sys.path`.
def _show(describe: Callable[[], str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(DELAY_S):
        return
    from tqdm import tqdm

    class Line(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # tqdm's monitor thread would outlive the line.

    # tqdm's default lock comes from `multiprocessing`. Making it would fix the program's start
    # method, so that its own call of `set_start_method` fails.
    Line.set_lock(threading.RLock())

    with Line(bar_format="{desc}", leave=False) as line:
        while not done.is_set():
            line.set_description_str(f"samerun: {describe()}, {time.monotonic() - start:.0f} s")
            done.wait(_REFRESH_S)


def _is_rank_0() -> bool:
    try:
        return World.detect().rank == 0
    except ValueError:
        return True  # The loader will say what is wrong with the launcher's variables.
