"""Starts, watches and ends one instance process."""

import asyncio
import dataclasses
import socket
from collections.abc import Callable, Sequence
from typing import Any

from inferbus.config.as_json import config_to_json
from inferbus.protocol.protos import Message
from inferbus.system.errors import quoted
from inferbus_workers.devices.inventory import VISIBLE
from inferbus_workers.environments.choice import interpreter_for
from inferbus_workers.environments.interpreter import Interpreter
from inferbus_workers.environments.variables import variables_for
from inferbus_workers.executor.child import Child
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.executor.plan import ProcessPlan
from inferbus_workers.executor.warmup import Sample, warm_up
from inferbus_workers.instance.frames import Stop

FINALIZE_S = 10
_LAST_WORDS_S = 0.5  # for a process that has closed its channels to show how it ended


# Given the socket for descriptors, and what to call after a fatal error and when the channel is lost.
NewHandle = Callable[[socket.socket, Callable[[str], None], Callable[[], None]], InstanceHandle]
OnExit = Callable[["InstanceProcess", str], None]


class InstanceProcess:
    def __init__(self, plan: ProcessPlan, new_handles: Sequence[NewHandle], on_exit: OnExit) -> None:
        self.plan = plan
        self.instances: list[InstanceHandle] = []
        self._new_handles = new_handles
        self._on_exit = on_exit
        self._child: Child | None = None

    @property
    def own_pids(self) -> list[int]:
        """None where it runs other models too."""
        return [self._child.pid] if self._child else []

    async def open(self, completes_config: bool = False) -> dict[str, Any]:
        """Start the process and read the model's files. Gives the config as the backend completes it."""
        spec, visible = dataclasses.replace(self.plan.spec, completes_config=completes_config), self.plan.visible_gpus
        interpreter = await interpreter_for(spec, variables_for(spec) | ({} if visible is None else {VISIBLE: visible}))
        loop = asyncio.get_running_loop()
        channels = [(socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)) for _ in range(spec.lanes)]
        theirs = [pair[1] for channel in channels for pair in channel]
        try:
            for new_handle, ((frames, _), (fds, _)) in zip(self._new_handles, channels, strict=True):
                fds.setblocking(False)
                self.instances.append(instance := new_handle(fds, self.kill, self._lost_channel))
                await loop.create_unix_connection(lambda instance=instance: instance, sock=frames)  # type: ignore[misc]
            self._launch(interpreter, [end.fileno() for end in theirs])
        finally:
            for end in theirs:
                end.close()
        config: dict[str, Any] = await self.instances[0].load(dataclasses.asdict(spec))
        return config

    async def start(self, config: Message, samples: Sequence[Sample]) -> None:
        await self.instances[0].start(config_to_json(config))
        for instance in self.instances:
            for sample in samples:
                await warm_up(instance, config, sample)

    async def stop(self, patience_s: float) -> None:
        if self._child is None:
            self._end("it was never started")
            return
        for instance in self.instances:
            instance.send(Stop())
        await self._wait_until_gone(self._child, patience_s)

    def kill(self, why: str = "") -> None:
        if self._child is not None:
            self._child.kill(why)

    def exited(self, ending: str) -> None:
        self._end(f"the process of model {quoted(self.plan.spec.name)} {ending}; see the server's log")

    def _launch(self, interpreter: Interpreter, fds: list[int]) -> None:
        name = self.plan.spec.instance_name
        self._child = Child(interpreter, "inferbus_workers.instance.main", name, fds, self.exited)

    async def _wait_until_gone(self, child: Child, patience_s: float) -> None:
        await asyncio.wait([child.watcher], timeout=patience_s)
        child.kill()
        await asyncio.wait([child.watcher])

    def _end(self, reason: str) -> None:
        self._on_exit(self, reason)
        for instance in self.instances:
            instance.end(reason)

    def _lost_channel(self) -> None:
        asyncio.get_running_loop().call_later(_LAST_WORDS_S, self.kill)
