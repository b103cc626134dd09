"""Histograms of the time in each stage. Under heavy traffic their totals stay exact, and their shape is sampled."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from inferbus.protocol import counters
from inferbus.protocol.counters import TICK_NS
from inferbus.protocol.messages import Compute

ALL_BINNED, BINNED_EVERY = 10, 13  # batches between two takes. Binning each would cost an ensemble 5% of its rate

_Batch = tuple[Sequence[int], int, int, Compute]  # when each request was sent, and the batch's start, end and phases


class StageTimes:
    def __init__(self) -> None:
        self._bins = [defaultdict[int, int](int) for _ in counters.SUMMARIES]
        self._batches = self._unbinned = 0
        self._last: _Batch | None = None

    def note(self, sent: Sequence[int], started_ns: int, ended_ns: int, compute: Compute) -> None:
        self._batches = batches = self._batches + 1
        self._unbinned += len(sent)
        self._last = sent, started_ns, ended_ns, compute
        if batches <= ALL_BINNED or not batches % BINNED_EVERY:
            self._bin(sent, started_ns, ended_ns, compute)

    def take(self) -> Counter[str]:
        if self._unbinned and self._last:
            self._bin(*self._last)
        counts, self._batches = Counter[str](), 0
        for stage, bins in zip(counters.SUMMARIES, self._bins, strict=True):
            counts.update({counters.in_bin(stage, index): count for index, count in bins.items()})
            bins.clear()
        return counts

    def _bin(self, sent: Sequence[int], started_ns: int, ended_ns: int, compute: Compute) -> None:
        """This batch stands for those that were passed over since the last."""
        requests, self._unbinned = self._unbinned, 0
        share, spare = divmod(requests, len(sent))
        wholes, queues, inputs, infers, outputs = self._bins
        for place, sent_ns in enumerate(sent):
            weight = share + (place < spare)
            wholes[((ended_ns - sent_ns) // TICK_NS).bit_length()] += weight
            queues[((started_ns - sent_ns) // TICK_NS).bit_length()] += weight
        inputs[(compute.input_ns // TICK_NS).bit_length()] += requests
        infers[(compute.infer_ns // TICK_NS).bit_length()] += requests
        outputs[(compute.output_ns // TICK_NS).bit_length()] += requests
