"""What the generator needs of a server, whichever protocol leads to it."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from inferbus.protocol.arrays import Array
from inferbus.protocol.datatypes import to_config_type
from inferbus.protocol.tensors import Tensor
from inferbus.samples.requests import Config
from inferbus.system.errors import quoted
from inferbus_loadtest.perf.loops import Call

ANY_BATCH_SIZE = 2**31 - 1

Outputs = dict[str, Array]


class Model(NamedTuple):
    name: str
    version: str = ""

    def __str__(self) -> str:
        return quoted(self.name) + (f" version {self.version}" if self.version else "")


@dataclass(frozen=True)
class Access:
    key: str = ""
    tls: ssl.SSLContext | None = None
    ca_file: str = ""  # gRPC takes the files that `tls` was made from
    cert_file: str = ""
    key_file: str = ""


class Target(Protocol):
    """Its methods, and the calls that it prepares, raise `InferError`."""

    protocol: str

    async def config(self, model: Model) -> Config: ...

    async def statistics(self, model: Model) -> list[dict[str, Any]]:
        """For each version, in the layout of Triton's statistics extension."""

    def prepare(self, model: Model, inputs: Sequence[Tensor]) -> Call:
        """Encodes now, so that sending costs little."""

    async def close(self) -> None: ...


def config_from_metadata(metadata: dict[str, Any]) -> Config:
    """For a server without Triton's config extension. A variable first dimension in every input is the batch's."""
    shapes = [[int(size) for size in tensor.get("shape", ())] for tensor in metadata.get("inputs") or ()]
    batches = bool(shapes) and all(len(shape) > 1 and shape[0] == -1 for shape in shapes)
    inputs = [
        {"name": tensor["name"], "data_type": to_config_type(tensor["datatype"]), "dims": shape[batches:]}
        for tensor, shape in zip(metadata.get("inputs") or (), shapes, strict=True)
    ]
    return {"max_batch_size": ANY_BATCH_SIZE * batches, "input": inputs}
