"""What a caller chooses about a map."""

from dataclasses import dataclass

from inferbus.errors import invalid
from inferbus.messages import DEFAULT_TIMEOUT_S, MAX_TIMEOUT_S, Parameters, checked_parameters


@dataclass(frozen=True)
class MapOptions:
    ordered: bool = True
    outputs: tuple[str, ...] = ()
    version: int | None = None
    parameters: Parameters | None = None
    batch_size: int | None = None
    background: bool = True
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        checked_parameters(self.parameters or {})
        if not 0 < self.timeout_s <= MAX_TIMEOUT_S:
            raise invalid(f"the timeout is {self.timeout_s} s; expected more than 0 and at most {MAX_TIMEOUT_S:g}")
        if self.batch_size is not None and self.batch_size < 1:
            raise invalid(f"the batch size is {self.batch_size}; expected 1 or more")
