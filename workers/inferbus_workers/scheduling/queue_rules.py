"""Triton's priorities and queue policies: where a request ranks, whether it may wait, and for how long. No I/O."""

from collections import Counter
from typing import NamedTuple

from inferbus.protocol.messages import Parameters
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import Code, InferError, invalid, quoted


class Place(NamedTuple):
    rank: int  # even; a request that has been delayed takes the odd rank after it
    timeout_s: float | None
    delays: bool  # at its timeout, rather than being refused


class QueueRules:
    def __init__(self, model: str, batching: Message) -> None:
        self._model = quoted(model)
        self._batching = batching
        self._waiting = Counter[int]()  # by level

    @staticmethod
    def apply_to(batching: Message) -> bool:
        return bool(
            batching.priority_levels > 1 or batching.default_queue_policy.ListFields() or batching.priority_queue_policy
        )

    def enter(self, parameters: Parameters | None) -> Place:
        batching = self._batching
        level, asked_us = (_whole(parameters or {}, key) for key in ("priority", "timeout"))
        level = level if 0 < level <= batching.priority_levels else batching.default_priority_level
        own = level in batching.priority_queue_policy
        policy = batching.priority_queue_policy[level] if own else batching.default_queue_policy
        if 0 < policy.max_queue_size <= self._waiting[level]:
            problem = f"the queue of model {self._model} is at its max_queue_size of {policy.max_queue_size}"
            raise InferError(Code.UNAVAILABLE, f"{problem}; retry later")
        timeout_us = policy.default_timeout_microseconds
        if policy.allow_timeout_override and asked_us:
            timeout_us = min(asked_us, timeout_us or asked_us)
        self._waiting[level] += 1
        delays = policy.timeout_action == model_config_pb2.ModelQueuePolicy.DELAY
        return Place(2 * level, timeout_us / 1e6 or None, delays)

    def leave(self, rank: int) -> None:
        self._waiting[rank // 2] -= 1
        if not self._waiting[rank // 2]:
            del self._waiting[rank // 2]

    def timed_out(self, place: Place) -> InferError:
        problem = f"request timeout expired after {place.timeout_s:g} s in the queue of model {self._model}"
        return InferError(Code.UNAVAILABLE, f"{problem}; retry later, or add workers")


def _whole(parameters: Parameters, key: str) -> int:
    value = parameters.get(key, 0)
    if type(value) is not int or value < 0:
        raise invalid(f"parameter {key} is {quoted(value)}; expected a whole number")
    return value
