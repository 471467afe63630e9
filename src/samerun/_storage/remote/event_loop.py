"""The asyncio loop on which a process makes its requests, and the clients that live there.

Unlike fsspec's loop and clients, these are never finalised. A forked child shares its parent's
sockets and epoll set, so closing its copies would break the parent's connections. And at exit,
closing them under a daemon thread's request would print errors. The kernel closes them instead.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import ctypes
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from typing import Any, TypeVar

from samerun._storage.remote.retries import RequestError

T = TypeVar("T")


class RequestLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.clients: dict[Hashable, Any] = {}
        self.opening = asyncio.Lock()
        # Whoever waits for a request gets its error. The default handler would also log URLs.
        self.set_exception_handler(lambda *_: None)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Never freed, even at exit.
        threading.Thread(target=self.run_forever, name="samerun-requests", daemon=True).start()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        """Run DNS look-ups on daemon threads. An executor's threads would hold up the exit."""
        future: concurrent.futures.Future[object] = concurrent.futures.Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func(*args))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return asyncio.wrap_future(future, loop=self)


_loop: RequestLoop | None = None
_starting = threading.Lock()


def run(request: Coroutine[object, object, T], describe: Callable[[Exception], RequestError]) -> T:
    """Wait for a coroutine, from any thread. `describe` turns a library's exception into ours."""
    future = asyncio.run_coroutine_threadsafe(request, own_loop())
    try:
        return future.result()
    except (RequestError, MemoryError):
        raise
    except Exception as error:
        raise describe(error) from None
    finally:
        future.cancel()  # The request is still running only after Ctrl-C.


async def client(key: Hashable, open_client: Callable[[], Awaitable[T]]) -> T:
    """Return this process's client for a key, which is opened on first use."""
    loop = own_loop()
    if key not in loop.clients:
        async with loop.opening:
            if key not in loop.clients:
                loop.clients[key] = await open_client()
    opened: T = loop.clients[key]
    return opened


def own_loop() -> RequestLoop:
    global _loop
    with _starting:
        if _loop is None:
            _loop = RequestLoop()
        return _loop


def _forget_in_child() -> None:
    global _loop, _starting
    _loop, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_in_child)
