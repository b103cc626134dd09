"""Waiting for child processes."""

import asyncio
import contextlib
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
