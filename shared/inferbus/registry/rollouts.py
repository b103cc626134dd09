"""A model's rollout, as the registry stores it: which version answers, and which is on trial."""

import contextlib
import secrets
from functools import lru_cache
from typing import Literal, Self

import pydantic
from pydantic import BaseModel, Field

PREFIX = "rollout:"


class Trial(BaseModel, allow_inf_nan=False):
    """How a candidate is tried, and when it has failed."""

    percent: float = Field(10, ge=0, le=100, description="the candidate's share of the requests")
    parameter: str = Field(
        "", max_length=256, description="a request parameter whose value always meets the same version"
    )
    shadow: bool = Field(False, description="give the candidate copies, and discard its answers")
    max_error_percent: float = Field(5, ge=0, le=100, description="roll back past this share of errors; 100 never")
    max_slowdown: float = Field(
        3, ge=0, description="roll back if the median latency is this many times the stable one's; 0 never"
    )
    max_latency_ms: float = Field(0, ge=0, description="roll back if the 95th percentile passes this; 0 never")
    min_requests: int = Field(20, ge=1, le=500, description="how many requests a worker must see before it judges")


class Rollout(BaseModel, frozen=True):
    format: Literal[1] = 1
    revision: str = Field(default_factory=lambda: secrets.token_hex(8))
    phase: Literal["held", "trying", "promoted", "rolled back"]
    stable: int  # answers the requests that name no version
    candidate: int | None = None
    previous: int | None = None  # the stable version before a promotion
    trial: Trial = Trial.model_validate({})
    lapses_above: int | None = None  # a version newer than this ends the rollout
    reason: str = ""  # for rolling back
    rejected_before: tuple[int, ...] = ()  # the versions that the model's earlier rollouts rolled back
    counted_before: dict[int, dict[str, int]] = {}  # the two versions' counters when the trial began

    @property
    def on_trial(self) -> int | None:
        return self.candidate if self.phase == "trying" else None

    @property
    def rejected(self) -> tuple[int, ...]:
        """The versions that were rolled back, and have not been asked for since. They stay out after it has lapsed."""
        numbers = {*self.rejected_before} - {self.candidate}
        if self.phase == "rolled back" and self.candidate is not None:
            numbers.add(self.candidate)
        return tuple(sorted(numbers - {self.stable}))

    def has_lapsed(self, newest: int) -> bool:
        return self.lapses_above is not None and newest > self.lapses_above

    def ended(self, phase: Literal["promoted", "rolled back"], newest: int, reason: str = "") -> Self:
        """`newest` is the highest version in the repository. None up to it goes live by itself afterwards."""
        changes: dict[str, object] = {"phase": phase, "reason": reason, "revision": secrets.token_hex(8)}
        if phase == "promoted":
            changes |= {"stable": self.candidate, "previous": self.stable}
        elif self.previous is not None:
            changes |= {"stable": self.previous, "previous": None}
        return self.model_copy(update=changes | {"lapses_above": max(newest, self.stable, self.candidate or 0)})


@lru_cache(4096)
def read_rollout(text: str) -> Rollout | None:
    """One in a later format is passed over."""
    with contextlib.suppress(pydantic.ValidationError):
        return Rollout.model_validate_json(text)
    return None
