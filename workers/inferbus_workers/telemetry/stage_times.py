"""Histograms of the time in each stage. Under heavy traffic their totals stay exact, and their shape is sampled."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from inferbus.protocol import counters
from inferbus.protocol.counters import TICK_NS
from inferbus.protocol.messages import Compute

ALL_BINNED, BINNED_EVERY = 10, 13  # of the batches in one call. Binning each would cost an ensemble 5% of its rate


class Answered(Struct, gc=False):
    """The requests of one batch that succeeded."""

    sent: Sequence[int]  # when each was
    rows: int
    started_ns: int
    ended_ns: int
    compute: Compute


def bin_stage_times(batches: Sequence[Answered], sizes: Sequence[int]) -> Counter[str]:
    """`sizes` has each batch's number of requests."""
    bins, start = [defaultdict[int, int](int) for _ in counters.SUMMARIES], 0
    wholes, queues, inputs, infers, outputs = bins
    while start < len(batches):
        end = min(start + (1 if start < ALL_BINNED else BINNED_EVERY), len(batches))
        batch, requests, start = batches[end - 1], sum(sizes[start:end]), end  # it stands for those passed over
        share, spare = divmod(requests, len(batch.sent))
        for place, sent_ns in enumerate(batch.sent):
            weight = share + (place < spare)
            wholes[((batch.ended_ns - sent_ns) // TICK_NS).bit_length()] += weight
            queues[((batch.started_ns - sent_ns) // TICK_NS).bit_length()] += weight
        inputs[(batch.compute.input_ns // TICK_NS).bit_length()] += requests
        infers[(batch.compute.infer_ns // TICK_NS).bit_length()] += requests
        outputs[(batch.compute.output_ns // TICK_NS).bit_length()] += requests
    stages = zip(counters.SUMMARIES, bins, strict=True)
    return Counter({counters.in_bin(stage, index): count for stage, each in stages for index, count in each.items()})
