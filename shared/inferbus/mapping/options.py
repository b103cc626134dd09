"""What a caller chooses about a map, some of which it also chooses about a call or a job."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from inferbus.protocol.messages import DEFAULT_TIMEOUT_S, MAX_TIMEOUT_S, Parameters, checked_parameters
from inferbus.protocol.traces import Trace
from inferbus.system.errors import invalid, quoted


@dataclass
class MapOptions:
    ordered: bool = True
    outputs: Sequence[str] = ()
    version: int | None = None
    parameters: Parameters | None = None
    batch_size: int | None = None
    background: bool = True
    timeout_s: float = DEFAULT_TIMEOUT_S
    trace: Trace | None = None

    def __post_init__(self) -> None:
        checked_parameters(self.parameters or {})
        self.outputs, self.version = output_names(self.outputs), version_number(self.version)
        self.timeout_s = checked_timeout(self.timeout_s)
        if self.batch_size is not None and self.batch_size < 1:
            raise invalid(f"the batch size is {self.batch_size}; expected 1 or more")


def output_names(outputs: Sequence[str]) -> tuple[str, ...]:
    return (outputs,) if isinstance(outputs, str) else tuple(outputs)


def version_number(version: Any) -> int | None:
    """It may be text, as tritonclient has it, or one of NumPy's numbers."""
    try:
        return None if version is None else int(version) if isinstance(version, str) else operator.index(version)
    except (TypeError, ValueError):
        raise invalid(f"the model version is {quoted(version)}; expected a whole number") from None


def checked_timeout(timeout_s: float) -> float:
    if not 0 < timeout_s <= MAX_TIMEOUT_S:
        raise invalid(f"the timeout is {timeout_s} s; expected more than 0 and at most {MAX_TIMEOUT_S:g}")
    return float(timeout_s)
