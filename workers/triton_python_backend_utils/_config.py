"""Reading a model's configuration, and completing it from `auto_complete_config`."""

import json
from typing import Any

import numpy as np

from inferbus.protocol.arrays import DTYPES
from inferbus.protocol.datatypes import to_config_type

Json = dict[str, Any]

TRITON_STRING_TO_NUMPY: dict[str, type] = {to_config_type(name): dtype.type for name, dtype in DTYPES.items()}

_IN_ENUM_ORDER = "BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
TYPE_NUMBERS = {f"TYPE_{name}": number for number, name in enumerate(_IN_ENUM_ORDER.split(), 1)}


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return next((TRITON_STRING_TO_NUMPY[name] for name, number in TYPE_NUMBERS.items() if number == data_type), None)


def numpy_to_triton_type(data_type: Any) -> int | None:
    scalar = np.object_ if np.dtype(data_type).kind in "SU" else np.dtype(data_type).type
    return next((TYPE_NUMBERS[name] for name, known in TRITON_STRING_TO_NUMPY.items() if known is scalar), None)


def get_input_config_by_name(model_config: Json, name: str) -> Json | None:
    return _find(model_config, "input", name)


def get_output_config_by_name(model_config: Json, name: str) -> Json | None:
    return _find(model_config, "output", name)


def using_decoupled_model_transaction_policy(model_config: Json) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled", False))


class ModelConfig:
    """What a model adds must agree with what config.pbtxt says; a conflict raises ValueError."""

    def __init__(self, model_config: str) -> None:
        self._config: Json = json.loads(model_config)

    def __str__(self) -> str:
        return str(self._config)

    def as_dict(self) -> Json:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._config.get("max_batch_size", 0)) > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {written}, but the model takes only {max_batch_size}")
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._config:
                raise ValueError(f"config.pbtxt has {other}, but the model asks for dynamic_batching")
        self._config.setdefault("dynamic_batching", {})

    def add_input(self, input: Json) -> None:
        self._add("input", input, may_have={"optional"})

    def add_output(self, output: Json) -> None:
        self._add("output", output, may_have=set())

    def set_model_transaction_policy(self, transaction_policy_dict: Json) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has no {sorted(unknown)}; expected only 'decoupled'")
        written = self._config.setdefault("model_transaction_policy", dict(transaction_policy_dict))
        if written | transaction_policy_dict != written:
            raise ValueError(f"config.pbtxt has the policy {written}, but the model has {transaction_policy_dict}")

    def _add(self, side: str, tensor: Json, may_have: set[str]) -> None:
        required = {"name", "data_type", "dims"}
        if not required <= tensor.keys() <= required | may_have:
            raise ValueError(f"{side} {tensor} must have {sorted(required)}, and may have {sorted(may_have)}")
        tensor = tensor | {"dims": [int(size) for size in tensor["dims"]]}
        written = _find(self._config, side, tensor["name"])
        if written is None:
            self._config.setdefault(side, []).append(tensor)
            return
        for key, value in tensor.items():
            if written.get(key) not in (value, None, False, [], "TYPE_INVALID"):
                raise ValueError(
                    f"{side} {tensor['name']!r} has {key} {written[key]} in config.pbtxt, but {value} in the model"
                )
        written.update(tensor)


def _find(config: Json, side: str, name: str) -> Json | None:
    return next((tensor for tensor in config.get(side, ()) if tensor["name"] == name), None)
