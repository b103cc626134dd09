"""An instance process. Its arguments: a name for `ps`, its parent's id, and two sockets for each instance."""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from inferbus.system.errors import LoadError, sendable
from inferbus.system.host import die_with_parent
from inferbus.transfer.pool import Pool
from inferbus_workers.backends.base import (
    Backend,
    Config,
    DeviceLost,
    ModelSpec,
    OutOfDeviceMemory,
    describe_exception,
)
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.backends.failures import device_error
from inferbus_workers.backends.tracebacks import log_exception, withhold_messages
from inferbus_workers.instance.batch_runner import BatchRunner
from inferbus_workers.instance.frames import Execute, Fatal, Load, Loaded
from inferbus_workers.instance.server import WorkerServer
from inferbus_workers.instance.splitting import may_use_gpu
from inferbus_workers.instance.worker_channel import WorkerChannel
from triton_python_backend_utils import _host


def main() -> None:
    fds = follow_worker()
    channels = [WorkerChannel(*pair) for pair in zip(fds[::2], fds[1::2], strict=True)]
    pool = Pool()
    _host.server = WorkerServer(channels[0], pool)
    run_model(channels, pool, alone=True)


def follow_worker() -> list[int]:
    """Leave it to the worker when this process ends. Gives the descriptors that it was passed."""
    parent, *fds = map(int, sys.argv[2:])
    del sys.argv[1:]  # models that parse arguments must not find ours
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGTERM):
        # A service manager sends these to every process, and it is the worker that decides when a model has drained.
        # A handler, unlike SIG_IGN, is not inherited by the programs that a model starts.
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    return fds


def run_model(channels: list[WorkerChannel], pool: Pool, alone: bool) -> None:
    """Load a model, and run its batches until it is told to stop."""
    try:
        spec = ModelSpec(**_next_step(channels[0]))
        backend, config = _load(spec, channels[0])
    except _Stopped:
        return
    if alone:
        gc.freeze()  # the model's objects live as long as this process
    first, *others = (BatchRunner(backend, spec, config, pool, channel) for channel in channels)
    threads = [threading.Thread(target=_serve, args=(runner,), daemon=True) for runner in others]
    for thread in threads:
        thread.start()
    _serve(first)
    for thread in threads:
        thread.join()
    backend.stop()


@contextlib.contextmanager
def fatal_unless_left() -> Iterator[None]:
    try:
        yield
    except ConnectionError:  # the worker has closed the channel, and waits for nothing on it
        pass
    except BaseException as error:  # a thread that ended quietly would leave its requests waiting
        log_exception(error)
        os._exit(1)


class _Stopped(BaseException):
    """Before the model had loaded."""


def _next_step(channel: WorkerChannel) -> Any:
    frame, _ = channel.next_order()
    if not isinstance(frame, Load):
        raise _Stopped
    return json.loads(frame.json)


def _load(spec: ModelSpec, channel: WorkerChannel) -> tuple[Backend, Config]:
    try:
        backend = create_backend(spec)
        channel.send(Loaded(json.dumps(backend.complete_config(spec.config) if spec.completes_config else {})))
        backend.start(config := _next_step(channel))
    except Exception as error:
        reason = str(error) if isinstance(error, LoadError) else describe_exception(error, spec)
        failure = device_error(error) if may_use_gpu(spec) else None
        channel.send(Loaded(problem=sendable(reason), out_of_memory=isinstance(failure, OutOfDeviceMemory)))
        if isinstance(failure, DeviceLost):  # for the sake of any other models in this process
            channel.send(Fatal(sendable(str(failure))))
        channel.next_order()  # the worker reads the reason before it sees this process end
        raise _Stopped from None
    withhold_messages()
    channel.send(Loaded(calls_models=getattr(backend, "calls_models", False)))
    return backend, config


def _serve(runner: BatchRunner) -> None:
    with fatal_unless_left():
        while True:
            frame, fds = runner.channel.next_order()
            if not isinstance(frame, Execute):
                return
            runner.run(frame.requests, fds)


if __name__ == "__main__":
    main()
