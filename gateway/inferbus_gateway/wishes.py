"""What a caller asks of the gateway itself, beside the inference: where tensors live, and in what form."""

from collections.abc import Mapping

from msgspec import Struct, field

from inferbus_gateway.classification import checked_class_count
from inferbus_gateway.regions import REGION, Part, read_part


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
