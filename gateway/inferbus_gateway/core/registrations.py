"""What a client has open at a gateway: shared memory and sequences. The coordinator imports it, so it has no NumPy."""

from msgspec import Struct

SYSTEM, CUDA = "system", "cuda"

SequenceKey = tuple[str, int | str | float | bool]  # a model, and whatever a client gave as the id


class Registration(Struct, frozen=True):
    kind: str
    name: str
    size: int
    key: str = ""  # these two for SYSTEM
    offset: int = 0
    handle: bytes = b""  # and these for CUDA
    device: int = 0
