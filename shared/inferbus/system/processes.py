"""Waiting for child processes, and ending what they start."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import threading


async def wait_for_exit(child: "subprocess.Popen[bytes]") -> int:
    """Wait on a thread of its own: a shared executor would fill up, and sandboxes may lack pidfd_open."""
    loop, exited = asyncio.get_running_loop(), asyncio.Event()

    def wait() -> None:
        child.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(exited.set)

    threading.Thread(target=wait, name=f"wait-{child.pid}", daemon=True).start()
    await exited.wait()
    return child.returncode


class Fuse:
    """A pipe whose closing kills a process group. The kernel sends the signal, so it works after a SIGKILL too."""

    def __init__(self, group: int) -> None:
        self._ends = os.pipe()
        for end in self._ends:  # whichever closes first sets off the other
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def close(self) -> None:
        for end in self._ends:
            os.close(end)
