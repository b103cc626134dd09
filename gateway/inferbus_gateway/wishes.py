"""What a caller asks of the gateway itself, beside the inference: where tensors live, and in what form."""

from collections.abc import Callable, Mapping

from msgspec import Struct, field

from inferbus.messages import Reply
from inferbus.registry.records import ModelRecord
from inferbus.tensors import Tensor
from inferbus_gateway.classification import checked_class_count, classify
from inferbus_gateway.context import as_infer_error
from inferbus_gateway.descriptions import loaded_versions
from inferbus_gateway.regions import REGION, Part, Place, read_part


class Wishes(Struct):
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


def finish_reply(
    model: ModelRecord,
    classes: Mapping[str, int],
    targets: Mapping[str, Place],
    on_done: Callable[[Reply], None],
    reply: Reply,
) -> None:
    # A worker that has only just joined may answer with a version that this gateway has yet to hear of.
    version = model.versions.get(reply.version) or model.versions[max(loaded_versions(model))]
    try:
        for index, tensor in enumerate(reply.outputs):
            if count := classes.get(tensor.name):
                tensor = classify(
                    tensor, count, version.labels.get(tensor.name, ()), version.config["max_batch_size"] > 0
                )
            if tensor.name in targets:
                targets[tensor.name].write(tensor)
                tensor = Tensor(tensor.name, tensor.datatype, tensor.shape, b"")
            reply.outputs[index] = tensor
    except Exception as error:
        reply = Reply([], error=as_infer_error(error).with_traceback(None), final=reply.final)
    on_done(reply)
