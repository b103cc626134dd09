"""An instance process. Its arguments: a name for `ps`, its parent's id, and two sockets for each instance."""

import gc
import json
import os
import signal
import sys
import threading
from typing import Any

from inferbus.errors import LoadError, sendable
from inferbus.host import die_with_parent
from inferbus.memory.pool import Pool
from inferbus_workers.backends.base import Backend, Config, ModelSpec, describe_exception
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.backends.tracebacks import log_exception, withhold_messages
from inferbus_workers.instance.executor import Executor
from inferbus_workers.instance.frames import Execute, Load, Loaded
from inferbus_workers.instance.line import Line
from inferbus_workers.instance.server import WorkerServer
from triton_python_backend_utils import _host


def main() -> None:
    parent, *fds = map(int, sys.argv[2:])
    del sys.argv[1:]  # models that parse arguments must not find ours
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGTERM):
        # A service manager sends these to every process, and it is the worker that decides when a model has drained.
        # A handler, unlike SIG_IGN, is not inherited by the programs that a model starts.
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    lines = [Line(*pair) for pair in zip(fds[::2], fds[1::2], strict=True)]
    spec = ModelSpec(**_next_step(lines[0]))
    pool = Pool()
    _host.server = WorkerServer(lines[0], pool)
    backend, config = _load(spec, lines[0])
    first, *others = (Executor(backend, spec, config, pool, line) for line in lines)
    threads = [threading.Thread(target=_serve, args=(executor,), daemon=True) for executor in others]
    for thread in threads:
        thread.start()
    _serve(first)
    for thread in threads:
        thread.join()
    backend.stop()


def _next_step(line: Line) -> Any:
    frame, _ = line.next_order()
    if not isinstance(frame, Load):
        sys.exit()
    return json.loads(frame.json)


def _load(spec: ModelSpec, line: Line) -> tuple[Backend, Config]:
    try:
        backend = create_backend(spec)
        line.send(Loaded(json.dumps(backend.complete_config(spec.config) if spec.completes_config else {})))
        backend.start(config := _next_step(line))
    except Exception as error:
        reason = str(error) if isinstance(error, LoadError) else describe_exception(error, spec)
        line.send(Loaded(problem=sendable(reason)))
        line.next_order()  # the worker reads the reason before it sees this process end
        sys.exit(1)
    withhold_messages()
    line.send(Loaded())
    gc.freeze()  # the model's objects live as long as this process
    return backend, config


def _serve(executor: Executor) -> None:
    try:
        while True:
            frame, fds = executor.line.next_order()
            if not isinstance(frame, Execute):
                return
            executor.run(frame.tasks, fds)
    except BaseException as error:  # a thread that ended quietly would leave its requests waiting
        log_exception(error)
        os._exit(1)


if __name__ == "__main__":
    main()
