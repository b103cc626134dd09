"""The context that travels with a traced request, and the record of each stop on its way."""

import enum
import os
import re
from typing import Annotated, Self

from msgspec import Meta, Struct, field

MAX_VISITS = 256  # that one reply carries
MAX_STATE_CHARS = 512
MAX_ID_CHARS = 256

_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*)?")


class Purpose(enum.IntEnum):
    OFFERED = 0  # by a producer, so the worker decides
    EXPORT = 1
    FILE = 2
    FILE_WITH_TENSORS = 3


class Trace(Struct, array_like=True, frozen=True):
    """W3C Trace Context. Once read, `parent` is always in the form of version 00."""

    parent: str
    state: str = ""
    purpose: int = Purpose.OFFERED

    @classmethod
    def begin(cls, purpose: int) -> Self:
        return cls(f"00-{os.urandom(16).hex()}-{os.urandom(8).hex()}-01", "", purpose)

    @classmethod
    def read(cls, traceparent: str, state: str = "", purpose: int = Purpose.OFFERED) -> Self | None:
        """One that is malformed is passed over, as the standard asks."""
        match = _TRACEPARENT.fullmatch(traceparent.strip())
        if not match or (match[1] == "00" and match[5]):
            return None
        return cls(f"00-{match[2]}-{match[3]}-{match[4]}", state if len(state) <= MAX_STATE_CHARS else "", purpose)

    @property
    def trace_id(self) -> str:
        return self.parent[3:35]

    @property
    def span_id(self) -> str:
        return self.parent[36:52]

    @property
    def is_sampled(self) -> bool:
        return bool(int(self.parent[53:], 16) & 1)

    def child(self) -> "Trace":
        purpose = self.purpose or Purpose.EXPORT
        return Trace(f"00-{self.trace_id}-{os.urandom(8).hex()}-01", self.state, purpose)


class TracedTensor(Struct, array_like=True):
    activity: str
    name: str
    datatype: str
    shape: tuple[int, ...]
    text: str
    is_whole: bool


class Visit(Struct, array_like=True):
    """A request's time in a gateway, or with one model."""

    context: Trace  # names this visit
    parent_id: str  # empty where the trace began
    model: str
    request_id: str
    times: dict[str, int]  # by Triton's names for them, in nanoseconds since 1970
    protocol: str = ""  # HTTP or GRPC, in a gateway
    version: int = 0
    error: str = ""  # only the code, since a message may quote the request
    facts: dict[str, str | int | bool] = field(default_factory=dict)
    tensors: list[TracedTensor] = field(default_factory=list)


Visits = Annotated[list[Visit], Meta(max_length=MAX_VISITS)]
