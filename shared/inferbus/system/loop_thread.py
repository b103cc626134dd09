"""An event loop on a thread of its own, for code that blocks."""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from inferbus.system.errors import Code, InferError

T = TypeVar("T")


class LoopThread:
    """It keeps requests and NATS's heartbeats flowing while its users compute, or wait for a disk or a pipe."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        self.loop = loop
        self._stopping = False
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        with self._lock:
            if not self._takes_work():
                coroutine.close()
                raise InferError(Code.CANCELLED, "this client is closed, or was made before a fork; make a new one")
            future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, nobody wants the answer

    def stop_after(self, last: Coroutine[Any, Any, object]) -> bool:
        """Says whether it was this call that stopped the loop. If not, `last` has not run."""
        with self._lock:
            if not self._takes_work():
                last.close()
                return False
            self._stopping = True
        try:
            asyncio.run_coroutine_threadsafe(last, self.loop).result()
        finally:  # a uvloop that still runs when the interpreter ends crashes it, at its next timer
            self.loop.call_soon_threadsafe(self.loop.stop)
            self._thread.join()
        return True

    def _takes_work(self) -> bool:
        return not self._stopping and self._thread.is_alive()  # after a fork, the loop is the parent's
