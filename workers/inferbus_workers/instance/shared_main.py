"""A process that models share. Its arguments: a name for `ps`, its parent's id, and the socket that models come by."""

import gc
import socket
import threading

from inferbus.transfer.pool import Pool
from inferbus_workers.instance.main import fatal_unless_left, follow_worker, run_model
from inferbus_workers.instance.worker_channel import WorkerChannel


def main() -> None:
    (control_fd,) = follow_worker()
    control, channels = socket.socket(fileno=control_fd), []
    while True:
        more, fds, _, _ = socket.recv_fds(control, 1, 2, socket.MSG_CMSG_CLOEXEC)
        if not more:
            return
        channels.append(WorkerChannel(*fds))
        if more != b"+":
            threading.Thread(target=_run_model, args=(channels,), daemon=True).start()
            channels = []


def _run_model(channels: list[WorkerChannel]) -> None:
    with fatal_unless_left():
        run_model(channels, Pool(), alone=False)
    gc.collect()  # the worker takes closed channels to mean that the model's memory is free
    for channel in channels:
        channel.close()


if __name__ == "__main__":
    main()
