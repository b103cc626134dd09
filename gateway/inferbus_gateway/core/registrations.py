"""A client's request to register shared memory."""

from msgspec import Struct

SYSTEM, CUDA = "system", "cuda"


class Registration(Struct, frozen=True):
    kind: str
    name: str
    size: int
    key: str = ""  # these two for SYSTEM
    offset: int = 0
    handle: bytes = b""  # and these for CUDA
    device: int = 0
