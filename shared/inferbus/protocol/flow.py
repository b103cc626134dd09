"""Flow control for streamed responses. A reader grants the total cost of what it has taken, and a sender waits."""

from collections.abc import Iterable

from inferbus.protocol.tensors import Tensor

WINDOW = 2 * 2**20  # how far a sender may be ahead of its credit
GRANT_EVERY = WINDOW // 4
RESPONSE_COST = 1024  # beside its tensors' bytes


def cost_of(outputs: Iterable[Tensor]) -> int:
    return RESPONSE_COST + sum([len(tensor.data) for tensor in outputs])
