import fcntl
import os
import threading

from samerun._storage.locks import flock
from samerun._storage.locks.lease import Lease, LeaseHolder

from harness import wait_until


def test_a_lease_has_one_holder_at_a_time(tmp_path):
    first, second = (Lease(str(tmp_path / "lease"), 60, note) for note in ("first", "second"))
    assert first.take() is None
    assert second.take() == LeaseHolder("first", is_live=True)
    first.release()
    assert second.take() is None
    assert not second.has_taken_over
    second.release()
    assert not list(tmp_path.iterdir())


def test_a_holder_learns_that_its_lease_was_taken(tmp_path):
    first, second = (Lease(str(tmp_path / "lease"), 60) for _ in range(2))
    first.take()
    assert second.take(by_force=True) is None
    wait_until(first.is_lost, "the next heartbeat")
    first.release()
    assert (tmp_path / "lease").exists()
    second.release()


def test_only_an_unlocked_file_is_removed(tmp_path):
    path = str(tmp_path / "lock")
    with flock.locked(path, "the work"):
        assert not flock.remove_if_unlocked(path)
    assert flock.remove_if_unlocked(path)
    assert not os.path.exists(path)


def test_a_long_wait_for_a_lock_says_what_it_is_for(tmp_path, monkeypatch, caplog):
    def wait():
        with flock.locked(str(tmp_path / "lock"), "the index of a.csv"):
            pass

    monkeypatch.setattr(flock, "FIRST_NOTICE_S", 0)
    waiter = threading.Thread(target=wait)
    with open(tmp_path / "lock", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        waiter.start()
        wait_until(lambda: "for another process to finish the index of" in caplog.text, "a notice")
    waiter.join()
