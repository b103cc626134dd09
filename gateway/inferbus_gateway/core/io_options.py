"""What a caller asks of the gateway itself, beside the inference: where tensors live, and Triton's classification."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from msgspec import Struct, field

from inferbus.protocol.arrays import to_array
from inferbus.protocol.messages import Reply
from inferbus.protocol.tensors import Tensor, join_strings
from inferbus.registry.records import ModelRecord
from inferbus.system.errors import invalid, quoted
from inferbus.transfer.offload import Offload
from inferbus_gateway.access.identity import as_infer_error
from inferbus_gateway.core.context import QUICK_BYTES
from inferbus_gateway.core.descriptions import loaded_versions
from inferbus_gateway.core.regions import QUICK_REGION_BYTES, REGION, MemorySlice, RegionSlice, read_part

MAX_CLASSES = 1_000_000  # in one output, over all its rows

_SCORES_PER_CLASS = 8  # that can be sorted in the time that one class takes to write


def checked_class_count(output: str, count: object) -> int:
    if type(count) is not int or count < 0:
        raise invalid(f"output {quoted(output)} asks for {quoted(count)} classes; expected a whole number")
    return count


def work_of(tensor: Tensor, count: int, batched: bool) -> int:
    """As the bytes of JSON that take about as long to parse."""
    scores = math.prod(tensor.shape)
    return 2 * (scores + _SCORES_PER_CLASS * min(scores, count * math.prod(tensor.shape[:1] if batched else ())))


def classify(tensor: Tensor, count: int, labels: Sequence[str], batched: bool) -> Tensor:
    """Give the highest scores, as "score:index:label"."""
    if tensor.datatype == "BYTES":
        raise invalid(f"output {quoted(tensor.name)} has datatype BYTES; classification expects numbers")
    batch = tensor.shape[:1] if batched else ()
    rows = to_array(tensor).reshape(math.prod(batch), math.prod(tensor.shape[len(batch) :]))
    count = min(count, rows.shape[1])
    if len(rows) * count > MAX_CLASSES:
        raise invalid(f"output {quoted(tensor.name)} asks for {len(rows) * count} classes; the limit is {MAX_CLASSES}")
    whole = rows.dtype.kind in "biu"
    rows = rows if whole else rows.astype(np.float64)
    # Inverting bits, unlike negating, also reverses the order of unsigned numbers.
    order = np.argsort(~rows if whole else -rows, axis=1, kind="stable")[:, :count]
    entries = []
    for score, index in zip(np.take_along_axis(rows, order, 1).ravel().tolist(), order.ravel().tolist(), strict=True):
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        entries.append(f"{score:{'d' if whole else 'f'}}:{index}{label}".encode())
    return Tensor(tensor.name, "BYTES", (*batch, count), join_strings(entries))


class IoOptions(Struct):
    binary_by_default: bool = False
    binary: dict[str, bool] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)  # how many to keep, of each output to classify
    sources: dict[int, RegionSlice] = field(default_factory=dict)  # by the input's place
    targets: dict[str, RegionSlice] = field(default_factory=dict)

    def note_output(self, name: str, parameters: Mapping[str, object]) -> None:
        if "classification" in parameters:
            self.classes[name] = checked_class_count(name, parameters["classification"])
        if REGION in parameters:
            self.targets[name] = read_part(name, parameters)

    def reads_much(self) -> bool:
        return sum(part.size for part in self.sources.values()) > QUICK_REGION_BYTES


PLAIN = IoOptions()  # most requests share this one, so it is never changed


class OutputProcessor:
    """Classifies a reply's outputs, and writes them to their regions."""

    def __init__(
        self,
        model: ModelRecord,
        io_options: IoOptions,
        targets: Mapping[str, MemorySlice],
        offload: Offload,
        client: str,
        on_done: Callable[[Reply], None],
    ) -> None:
        self._model = model
        self._classes = io_options.classes
        self._targets = targets
        self._offload, self._client = offload, client
        self._on_done = on_done

    def is_quick(self, reply: Reply) -> bool:
        work = sum(work_of(tensor, count, batched) for _, tensor, count, _, batched in self._to_classify(reply))
        written = sum(len(tensor.data) for tensor in reply.outputs if tensor.name in self._targets)
        return work <= QUICK_BYTES and written <= QUICK_REGION_BYTES

    def quickly(self, reply: Reply) -> None:
        try:
            for index, tensor, count, labels, batched in self._to_classify(reply):
                reply.outputs[index] = classify(tensor, count, labels, batched)
            for place, tensor in self._take_targets(reply):
                place.write(tensor)
        except Exception as error:
            reply = _failed(reply, error)
        self._on_done(reply)

    async def slowly(self, reply: Reply) -> None:
        try:
            for index, tensor, count, labels, batched in self._to_classify(reply):
                work = work_of(tensor, count, batched)
                reply.outputs[index] = await self._offload.run(
                    self._client, work, classify, tensor, count, labels, batched
                )
            for place, tensor in self._take_targets(reply):
                await place.write_in_steps(tensor)
        except Exception as error:
            reply = _failed(reply, error)
        self._on_done(reply)

    def _to_classify(self, reply: Reply) -> list[tuple[int, Tensor, int, Sequence[str], bool]]:
        # A worker that has only just joined may answer with a version that this gateway has yet to hear of.
        version = self._model.versions.get(reply.version) or self._model.versions[max(loaded_versions(self._model))]
        return [
            (index, tensor, count, version.labels.get(tensor.name, ()), version.config["max_batch_size"] > 0)
            for index, tensor in enumerate(reply.outputs)
            if (count := self._classes.get(tensor.name))
        ]

    def _take_targets(self, reply: Reply) -> list[tuple[MemorySlice, Tensor]]:
        taken = []
        for index, tensor in enumerate(reply.outputs):
            if tensor.name in self._targets:
                taken.append((self._targets[tensor.name], tensor))
                reply.outputs[index] = Tensor(tensor.name, tensor.datatype, tensor.shape, b"")
        return taken


def _failed(reply: Reply, error: Exception) -> Reply:
    return Reply([], error=as_infer_error(error).with_traceback(None), final=reply.final)
