"""Models that share a process, and so a CUDA context. It starts with its first model, and ends after its last."""

import asyncio
import socket
from collections.abc import Sequence

from inferbus.system import tasks
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.environments.interpreter import Interpreter
from inferbus_workers.executor.child import Child
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.executor.process import InstanceProcess, NewHandle, OnExit

_Key = tuple[str, str | None]  # the group's name, and the GPUs that its process sees


class SharedProcess:
    def __init__(self, key: _Key, interpreter: Interpreter, shared_processes: "SharedProcesses") -> None:
        self.models: set[SharedInstance] = set()
        self._key = key
        self._shared_processes = shared_processes
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        with theirs:
            name = f"process-group-{quoted(key[0])[1:-1]}"
            self.child = Child(
                interpreter, "inferbus_workers.instance.shared_main", name, [theirs.fileno()], self._exited
            )
        shared_processes[key] = self

    def add(self, model: "SharedInstance", fds: list[int]) -> None:
        """Each channel goes in a message of its own, which says whether more follow."""
        self.models.add(model)
        try:
            for start in range(0, len(fds), 2):
                socket.send_fds(self._control, [b"+" if start + 2 < len(fds) else b"."], fds[start : start + 2])
        except OSError as error:  # it has part of a model, which it would take for the start of the next
            self.kill(f"could not be given a model: {error}")
            raise LoadError(f"cannot join the process of group {quoted(self._key[0])}: {error}") from None

    def kill(self, why: str = "") -> None:
        self._take_no_more()
        self.child.kill(why)

    def _take_no_more(self) -> None:
        if self._shared_processes.get(self._key) is self:
            del self._shared_processes[self._key]

    def _exited(self, ending: str) -> None:
        self._take_no_more()
        self._control.close()
        while self.models:
            self.models.pop().exited(f"is shared by the group {quoted(self._key[0])}, and {ending}")


SharedProcesses = dict[_Key, SharedProcess]


class SharedInstance(InstanceProcess):
    def __init__(
        self, plan: ProcessPlan, new_handles: Sequence[NewHandle], on_exit: OnExit, shared_processes: SharedProcesses
    ) -> None:
        super().__init__(plan, new_handles, on_exit)
        self._shared_processes = shared_processes
        self._process: SharedProcess | None = None
        self._stopping = False
        self._channels_closed = asyncio.Event()

    @property
    def own_pids(self) -> list[int]:
        return []

    def kill(self, why: str = "") -> None:
        """A thread cannot be ended, so this is the end of the others too. They are restarted like any that die."""
        if self._process is not None and self in self._process.models:
            self._process.kill(why)

    def _launch(self, interpreter: Interpreter, fds: list[int]) -> None:
        key = self.plan.process_group, self.plan.visible_gpus
        self._process = self._shared_processes.get(key) or SharedProcess(key, interpreter, self._shared_processes)
        self._child = self._process.child
        self._process.add(self, fds)

    async def _wait_until_gone(self, child: Child, patience_s: float) -> None:
        """A batch or a load that is under way runs to its end, and only then is the model's memory freed."""
        self._stopping = True
        await tasks.wait_for(self._channels_closed, patience_s)
        if self._process is None or self not in self._process.models:
            return
        self._process.models.remove(self)
        self.exited("has let the model go")
        if not self._process.models:
            self._process.kill()
            await asyncio.wait([child.watcher])

    def _lost_channel(self) -> None:
        self._channels_closed.set()
        if not self._stopping:
            super()._lost_channel()
