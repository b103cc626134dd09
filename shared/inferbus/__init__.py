"""inferbus: serve Triton model repositories behind a shared queue. This module is the whole public API."""

from typing import TYPE_CHECKING

from inferbus.system import __version__
from inferbus.system.errors import Code, InferError

if TYPE_CHECKING:
    from inferbus.client import AsyncClient, Client
    from inferbus.jobs.records import Job
    from inferbus.mapping.rows import RowResult

__all__ = ["AsyncClient", "Client", "Code", "InferError", "Job", "RowResult", "__version__"]


def __getattr__(name: str) -> object:
    # Model processes import this package too, and must not pay for a NATS client.
    if name in ("AsyncClient", "Client", "Job", "RowResult"):
        from inferbus import client

        return getattr(client, name)
    raise AttributeError(f"module 'inferbus' has no attribute {name!r}")
