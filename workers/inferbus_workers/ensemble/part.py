"""What an ensemble knows of a step's model, which may be on any host."""

from typing import Protocol

from inferbus.protocol.protos import Message
from inferbus_workers.repository.signature import Signature


class StepModel(Protocol):
    config: Message
    signature: Signature
    labels: dict[str, list[str]]
    decoupled: bool
    runs_once: bool
    keeps_state: bool

    @property
    def trouble(self) -> str: ...

    @property
    def bundle_rows(self) -> int: ...

    @property
    def identity(self) -> bytes: ...
