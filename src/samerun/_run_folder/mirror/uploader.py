"""Sending a run to its mirror in the background, through outages.

Nothing is queued: each pass compares the folder with the mirror. So training and rotation go on
during an outage, and the first pass after it catches up. Waiting is an iterator, so that the
other ranks can hear from rank 0 meanwhile.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator

from samerun._errors import ResumeError
from samerun._notices import notify
from samerun._run_folder.mirror.pair import Pair
from samerun._run_folder.mirror.sender import Sender

PATIENCE_S = 20.0
"""A wait for the last upload ends once nothing has arrived for this long."""
RETRY_S, _ANSWER_S, _NOTICE_S, _LOOK_S = 2.0, 2.0, 3.0, 0.2


class Uploader:
    def __init__(self, pair: Pair, keep: int) -> None:
        self.pair, self._sender, self._clock = pair, Sender(pair, keep), pair.clock
        self._lock = threading.Lock()  # Guards the start and the end of the thread.
        self._thread: threading.Thread | None = None
        self._has_news = threading.Event()
        self._is_wanted = False  # From `wake` until a wait has ended.
        self._failures, self._fault, self._has_warned = 0, "", False

    def wake(self) -> None:
        """Have what is new in the folder sent. This never waits."""
        with self._lock:
            self._is_wanted = True
            self._has_news.set()
            if self._thread is None:
                if not self._failures:
                    self._clock.note_progress()
                thread = threading.Thread(target=self._work, name="samerun-mirror", daemon=True)
                thread.start()
                self._thread = thread
                threading.Thread(target=self._wait_at_exit, args=(thread,), daemon=False).start()

    def wait(self) -> Iterator[bool]:
        """Wait for the uploads while they make progress. Say so, and say if they have failed."""
        start, failures, has_told = time.monotonic(), self._failures, False
        location, fault = self.pair.location, ""
        while self._is_wanted and (thread := self._thread) is not None:
            thread.join(_LOOK_S)
            waited_s = time.monotonic() - start
            # In a long outage, each further wait, as after each epoch, lasts for one try only.
            one_try_s = PATIENCE_S if self._sender.is_answering else _ANSWER_S
            has_tried = self._failures > failures or waited_s > one_try_s
            if has_tried and self._clock.stalled_s() > PATIENCE_S:
                fault = "It does not answer."
                break
            if waited_s > _NOTICE_S and not has_told:
                has_told = True
                notify(
                    f"waiting for the last upload to the mirror {location}, unless nothing arrives "
                    f"for {PATIENCE_S:.0f} s."
                )
            yield True
        was_wanted, self._is_wanted = self._is_wanted, False
        if was_wanted and (fault := self._fault or fault):
            notify(
                f"the last upload did not reach the mirror {location}. {fault} Keep the run's "
                "folder: starting the script on it again sends what is missing."
            )

    def _wait_at_exit(self, thread: threading.Thread) -> None:
        """Keep Python from exiting under an upload. The thread itself might hang it for ever."""
        while thread.is_alive() and threading.main_thread().is_alive():
            thread.join(_LOOK_S)
        if not threading.main_thread().is_alive():
            list(self.wait())

    def _work(self) -> None:
        while True:
            self._has_news.clear()
            goes_on = self._try_to_send()
            with self._lock:
                if not (self._is_wanted and (goes_on or self._has_news.is_set())):
                    self._thread = None
                    return

    def _try_to_send(self) -> bool:
        """Make one pass. Return whether another is needed."""
        location = self.pair.location
        try:
            lacks_more = self._sender.send()
        except Exception as error:
            self._failures, self._fault = self._failures + 1, f"{str(error).rstrip('.')}."
            may_pass = not isinstance(error, ResumeError)
            if not self._has_warned and (self._failures > 1 or not may_pass):
                self._has_warned = True
                notify(
                    f"the mirror {location} is falling behind. {self._fault} Training goes on, "
                    "and the mirror catches up when it can."
                )
            self._has_news.wait(RETRY_S if may_pass else 0)
            return may_pass
        self._clock.note_progress()
        self._failures, self._fault = 0, ""
        if self._has_warned and not lacks_more:
            self._has_warned = False
            notify(f"the mirror {location} has caught up.")
        return lacks_more
