"""The program of each rank: `python rank.py LAUNCHER_PID SCRIPT [ARGUMENT ...]`.

It runs the script as `python SCRIPT` would, and adds three things. The rank dies with the launcher.
It writes down its stack when the launcher asks. And it leaves a record of when and how the script
failed: exit order cannot tell who failed first, because a rank's peers see its sockets close, and
fail, while it is still shutting down.

This file is run by its path and imports only the standard library, so the script is the first to
load samerun, NumPy or torch.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import faulthandler
import importlib.machinery
import json
import os
import signal
import sys
import time
import traceback
import types

STACK_SIGNAL = signal.SIGURG
"""Asks a rank for its stack. A process that has no handler ignores it."""

# A rank's files, in the folder of its TORCHELASTIC_ERROR_FILE.
RECORD_FILE, HEARTBEAT_FILE, STACK_FILE = "exit.json", "heartbeat.json", "stack.txt"

LOG_VARIABLE = "SAMERUN_RANK_LOG"
"""Names a file to which the rank appends all its output."""

_PR_SET_PDEATHSIG = 1


def _become_main(script: str, arguments: list[str]) -> types.ModuleType:
    # runpy would put this module back as __main__ when the script returns, and threads and exit
    # handlers could then no longer pickle the script's classes.
    module = types.ModuleType("__main__")
    module.__file__ = os.path.join(os.getcwd(), script)
    module.__loader__ = importlib.machinery.SourceFileLoader("__main__", module.__file__)
    vars(module).update(__builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = module
    sys.argv[:] = [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
    return module


def _main() -> None:
    launcher_pid, script, *arguments = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(launcher_pid):  # The launcher died before the request above.
        os.kill(os.getpid(), signal.SIGKILL)
    pid, folder = os.getpid(), os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"])
    if log := os.environ.pop(LOG_VARIABLE, None):
        with open(log, "ab") as file:
            for stream in sys.stdout, sys.stderr:
                os.dup2(file.fileno(), stream.fileno())

    def record(when: float, code: int, report: str, follows_peer: bool = False) -> None:
        if os.getpid() == pid:  # Not in a forked child.
            with contextlib.suppress(OSError), open(f"{folder}/{RECORD_FILE}", "w") as file:
                json.dump([when, code, report, follows_peer], file)

    os.environ["SAMERUN_PULSE_FILE"] = f"{folder}/{HEARTBEAT_FILE}"  # See samerun._heartbeat.
    stack = os.open(f"{folder}/{STACK_FILE}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACK_SIGNAL, stack, all_threads=False)  # Works inside C calls too.
    module = _become_main(script, arguments)
    try:
        with open(script, "rb") as code:
            source = code.read()
        exec(compile(source, str(module.__file__), "exec", dont_inherit=True), vars(module))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except SystemExit as request:
        if isinstance(request.code, int) and request.code:
            record(time.monotonic(), request.code % 256, "")
        elif request.code not in (None, 0):  # Python prints such a value, and exits with 1.
            record(time.monotonic(), 1, str(request.code))
        raise
    except BaseException as error:
        failed_at = time.monotonic()
        frames = error.__traceback__ and error.__traceback__.tb_next  # Without this function.
        error = error.with_traceback(frames)
        follows_peer = getattr(error, "caused_by_another_rank", False)  # Set by samerun.torch.
        record(failed_at, 1, "".join(traceback.format_exception(error)), follows_peer)
        sys.excepthook(type(error), error, frames)
        sys.exit(1)


if __name__ == "__main__":
    _main()
