"""The inputs that the server adds to a sequence's requests: controls, and implicit state."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from inferbus.config.tensors import datatype_of
from inferbus.protocol.arrays import DTYPES, from_array
from inferbus.protocol.messages import TENANTS_SEQUENCE_IDS, SequenceId
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import invalid, quoted
from inferbus_workers.repository import samples

State = dict[str, Tensor]  # by the name of the output that replaces it

_KIND = model_config_pb2.ModelSequenceBatching.Control
_PAIRS = {"int32_false_true": np.int32, "fp32_false_true": np.float32, "bool_false_true": np.bool_}


class SequenceInputs:
    def __init__(self, config: Message, folder: Path) -> None:
        self._model = quoted(config.name)
        self._batch = (1,) if config.max_batch_size else ()
        self._switches: dict[int, list[Tensor]] = {}  # each as false, and as true
        self._id: tuple[str, str] | None = None
        for entry in config.sequence_batching.control_input:
            for control in entry.control:
                if control.kind == _KIND.CONTROL_SEQUENCE_CORRID:
                    self._id = entry.name, datatype_of(control)
                for field, dtype in _PAIRS.items():
                    if pair := getattr(control, field):
                        self._switches[control.kind] = [self._scalar(entry.name, value, dtype) for value in pair]
        self.initial_state: State = {s.output_name: self._initial(s, folder) for s in config.sequence_batching.state}

    def check_id(self, sequence_id: SequenceId) -> None:
        datatype = self._id[1] if self._id else None
        if isinstance(sequence_id, str) and datatype in (None, "BYTES"):
            return
        highest = np.iinfo(DTYPES[datatype if datatype and datatype != "BYTES" else "UINT64"]).max
        if type(sequence_id) is not int or not (0 < sequence_id <= highest or sequence_id in TENANTS_SEQUENCE_IDS):
            raise invalid(f"sequence_id is {quoted(sequence_id)}; model {self._model} expects a number up to {highest}")

    def fitted_id(self, sequence_id: SequenceId, taken: Iterable[SequenceId]) -> SequenceId:
        """A tenant's id is too long for a 32-bit control input, which then gets one that no open sequence has."""
        if isinstance(sequence_id, str) or self._id is None or self._id[1] not in ("INT32", "UINT32"):
            return sequence_id
        in_use = set(taken)
        first = sequence_id if sequence_id not in TENANTS_SEQUENCE_IDS else 2**29 + int(sequence_id) % 2**29
        return next(number for number in itertools.chain([first], itertools.count(2**30)) if number not in in_use)

    def controls(self, sequence_id: SequenceId | None, start: bool, end: bool) -> list[Tensor]:
        """Without an id, those of an empty place in a batch."""
        values = {
            _KIND.CONTROL_SEQUENCE_START: start,
            _KIND.CONTROL_SEQUENCE_END: end,
            _KIND.CONTROL_SEQUENCE_READY: sequence_id is not None,
        }
        tensors = [pair[values[kind]] for kind, pair in self._switches.items()]
        if self._id is not None:
            name, datatype = self._id
            tensors.append(self._scalar(name, sequence_id or ("" if datatype == "BYTES" else 0), DTYPES[datatype].type))
        return tensors

    def _scalar(self, name: str, value: object, dtype: type) -> Tensor:
        return from_array(name, np.full((*self._batch, 1), value, dtype))

    def _initial(self, state: Message, folder: Path) -> Tensor:
        (given,) = state.initial_state or [None]
        shape = (*self._batch, *(given.dims if given else (max(size, 1) for size in state.dims)))
        if given and given.data_file:
            return samples.from_file(
                state.input_name, datatype_of(state), shape, folder / "initial_state", given.data_file
            )
        return samples.zeros(state.input_name, datatype_of(state), shape)
