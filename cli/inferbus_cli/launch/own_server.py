"""An `inferbus serve` that a command runs for its own use."""

import os
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from inferbus.system.errors import SetupError
from inferbus.system.host import tethered
from inferbus_cli import OWN_COMMAND


@contextmanager
def own_server(
    protocol: Literal["HTTP", "gRPC"], flags: Sequence[str], show: Callable[[str], object] = lambda line: None
) -> Iterator[str]:
    """Give its address. The port is a free one, since the usual one may be another server's."""
    ports = [f"--{protocol.lower()}-port=0"]
    ports += [f"--allow-{other}=false" for other in ("http", "grpc", "metrics") if other != protocol.lower()]
    with subprocess.Popen(
        tethered([*OWN_COMMAND, "serve", "--ephemeral", *flags, *ports]),
        stdout=subprocess.PIPE,
        text=True,
        env={name: value for name, value in os.environ.items() if not name.startswith("INFERBUS_")},
    ) as server:
        try:
            for line in server.stdout or ():
                show(line.rstrip("\n"))
                if line.startswith(f"{protocol} ") and ":" in line.split()[1]:
                    yield line.split()[1]
                    return
            raise SetupError("the server did not start, for the reasons above")
        finally:
            server.terminate()
            server.communicate()
