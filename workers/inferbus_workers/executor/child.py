"""A process that runs models' code. It and whatever it starts end with the worker, however that ends."""

import contextlib
import os
import subprocess
from collections.abc import Callable

from inferbus.system.errors import LoadError
from inferbus.system.host import describe_exit
from inferbus.system.processes import Fuse, wait_for_exit
from inferbus.system.tasks import spawn
from inferbus_workers.environments.interpreter import Interpreter
from inferbus_workers.executor.output import Output


class Child:
    def __init__(
        self, interpreter: Interpreter, module: str, name: str, fds: list[int], on_exit: Callable[[str], None]
    ) -> None:
        """`on_exit` is told how it ended."""
        self._output = Output(name)
        self._killed_for = ""
        # -P keeps the working directory off the import path. The name is there for `ps`.
        command = interpreter.command("-P", "-m", module, name, str(os.getpid()), *map(str, fds))
        try:
            self._popen = self._output.launch(
                command, interpreter.variables, fds, stdin=subprocess.DEVNULL, process_group=0
            )
            fuse = Fuse(self._popen.pid)
        except (OSError, ValueError) as error:
            raise LoadError(f"cannot start a process: {error}") from None
        self.pid = self._popen.pid
        self.watcher = spawn(self._watch(fuse, on_exit))

    def kill(self, why: str = "") -> None:
        self._killed_for = self._killed_for or why
        with contextlib.suppress(ProcessLookupError):
            self._popen.kill()

    async def _watch(self, fuse: Fuse, on_exit: Callable[[str], None]) -> None:
        ending = describe_exit(await wait_for_exit(self._popen))
        fuse.close()
        on_exit(self._killed_for or ending)
        await self._output.finish()
