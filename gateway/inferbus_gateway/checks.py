"""Checks on an inference request that both protocols need."""

from collections.abc import Mapping

from inferbus.errors import Code, InferError, invalid, quoted
from inferbus.messages import MAX_TENSORS


def check_tensor_count(side: str, count: int) -> None:
    if count > MAX_TENSORS:
        raise invalid(f"the request has {count} {side}; the limit is {MAX_TENSORS}")


def refuse_shared_memory(name: str, parameters: Mapping[str, object]) -> None:
    if "shared_memory_region" in parameters:
        raise InferError(
            Code.UNIMPLEMENTED,
            f"tensor {quoted(name)} is in a shared memory region, which this release cannot use; send its bytes",
        )
