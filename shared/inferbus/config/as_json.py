"""A model's configuration in the JSON form that Triton gives to clients and to Python models."""

from typing import Any

from google.protobuf import json_format

from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import LoadError


def config_to_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this spells out defaults and keeps 64-bit numbers as numbers."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            item_field = field.message_type.fields_by_name["value"]
            result[field.name] = {str(key): _to_json(item_field, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            result[field.name] = [_to_json(field, item) for item in value]
        elif not field.has_presence or message.HasField(field.name):
            result[field.name] = _to_json(field, value)
    return result


def config_from_json(fields: dict[str, Any]) -> Message:
    try:
        config = json_format.ParseDict(fields, model_config_pb2.ModelConfig())
    except json_format.ParseError as error:
        raise LoadError(f"not a model configuration: {error}") from None
    if steps := config.ensemble_scheduling.step:
        written = (fields.get("ensemble_scheduling") or fields["ensembleScheduling"])["step"]
        for step, entry in zip(steps, written, strict=False):
            if not step.model_version and entry.get("model_version", entry.get("modelVersion")) is None:
                step.model_version = -1  # left out, which protobuf makes version 0
    return config


def _to_json(field: Any, value: Any) -> Any:
    if field.message_type:
        return config_to_json(value)
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return value
