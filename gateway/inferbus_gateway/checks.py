"""Checks on an inference request that both protocols need."""

from collections.abc import Mapping

from inferbus.errors import Code, InferError, quoted


def refuse_shared_memory(name: str, parameters: Mapping[str, object]) -> None:
    if "shared_memory_region" in parameters:
        raise InferError(
            Code.UNIMPLEMENTED,
            f"tensor {quoted(name)} is in a shared memory region, which this release cannot use; send its bytes",
        )
