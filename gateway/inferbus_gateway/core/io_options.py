"""What a caller asks of the gateway itself, beside the inference: where tensors live, and in what form."""

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct, field

from inferbus.protocol.messages import Reply
from inferbus.protocol.tensors import Tensor
from inferbus.registry.records import ModelRecord
from inferbus.transfer.offload import Offload
from inferbus_gateway.core.classification import checked_class_count, classify, work_of
from inferbus_gateway.core.context import QUICK_BYTES, as_infer_error
from inferbus_gateway.core.descriptions import loaded_versions
from inferbus_gateway.core.regions import QUICK_REGION_BYTES, REGION, Part, Place, read_part


class IoOptions(Struct):
    binary_by_default: bool = False
    binary: dict[str, bool] = field(default_factory=dict)
    classes: dict[str, int] = field(default_factory=dict)  # how many to keep, of each output to classify
    sources: dict[int, Part] = field(default_factory=dict)  # by the input's place
    targets: dict[str, Part] = field(default_factory=dict)

    def note_output(self, name: str, parameters: Mapping[str, object]) -> None:
        if "classification" in parameters:
            self.classes[name] = checked_class_count(name, parameters["classification"])
        if REGION in parameters:
            self.targets[name] = read_part(name, parameters)

    def reads_much(self) -> bool:
        return sum(part.size for part in self.sources.values()) > QUICK_REGION_BYTES


class Finishing:
    """Classifies a reply's outputs, and writes them to their regions."""

    def __init__(
        self, model: ModelRecord, io_options: IoOptions, targets: Mapping[str, Place], on_done: Callable[[Reply], None]
    ) -> None:
        self._model = model
        self._classes = io_options.classes
        self._targets = targets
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

    async def slowly(self, offload: Offload, client: str, reply: Reply) -> None:
        try:
            for index, tensor, count, labels, batched in self._to_classify(reply):
                work = work_of(tensor, count, batched)
                reply.outputs[index] = await offload.run(client, work, classify, tensor, count, labels, batched)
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

    def _take_targets(self, reply: Reply) -> list[tuple[Place, Tensor]]:
        taken = []
        for index, tensor in enumerate(reply.outputs):
            if tensor.name in self._targets:
                taken.append((self._targets[tensor.name], tensor))
                reply.outputs[index] = Tensor(tensor.name, tensor.datatype, tensor.shape, b"")
        return taken


def _failed(reply: Reply, error: Exception) -> Reply:
    return Reply([], error=as_infer_error(error).with_traceback(None), final=reply.final)
