"""Fuzzes the HTTP tensor decoder and the wire decoder. Any exception but a refusal is a finding.

pip install atheris
python tests/fuzz/decoders.py http -max_total_time=60
python tests/fuzz/decoders.py wire -max_total_time=60
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["inferbus", "inferbus_gateway", "inferbus_workers"]):
    from inferbus.protocol import wire
    from inferbus.protocol.arrays import to_array
    from inferbus.protocol.datatypes import DATATYPES
    from inferbus.protocol.messages import Reply, Request
    from inferbus.protocol.segments import Handle
    from inferbus.protocol.tensors import Tensor, check_size
    from inferbus.system.errors import InferError
    from inferbus_gateway.http.codec import decode_request, outline_response, write_response
    from inferbus_gateway.http.generate import decode_prompt

CONFIG = {"max_batch_size": 4, "input": [{"name": "X", "data_type": "TYPE_INT32", "dims": [-1, 2]}]}


def use(tensors):
    """What a worker and an instance do with inputs."""
    for tensor in tensors:
        check_size(tensor.name, tensor.datatype, tensor.shape, len(tensor.data))
        if not isinstance(tensor.data, Handle):
            to_array(tensor)


def fuzz_http(data):
    """The first byte says how many at the end are binary."""
    body, request = data[1:], Request("m", [])
    json_length = b"%d" % max(0, len(body) - data[0]) if data and data[0] else None
    with contextlib.suppress(InferError):
        wishes = decode_request(request, body, json_length, lambda _: CONFIG, 32)
        wire.pack_request(1, request, request.inputs)
        use(request.inputs)
        write_response(outline_response("m", request.id, wishes, Reply(request.inputs))[0])
    with contextlib.suppress(InferError):
        decode_prompt(prompt := Request("m", []), body, CONFIG, 32)
        wire.pack_request(1, prompt, prompt.inputs)
        use(prompt.inputs)


def fuzz_wire(data):
    with contextlib.suppress(wire.MalformedError):
        for entry in wire.unpack(data, wire.Envelope).entries:
            wire.read_reply(entry)
            number, request = wire.read_request("m", entry)
            try:
                if isinstance(request, InferError):
                    raise request
                use(request.inputs)
            except InferError as error:
                wire.pack_reply(number, Reply.failure(error), [], None)


def http_seeds():
    region = {"shared_memory_region": "r", "shared_memory_byte_size": 8, "shared_memory_offset": 0}
    rest = {"id": "a", "parameters": {"p": 1.5}, "outputs": [{"name": "X", "parameters": {"classification": 1}}]}
    for datatype in DATATYPES:
        values = {"BYTES": ["a", "\u00e9"], "BOOL": [True, False]}.get(datatype, [1, 2])
        for tail, fields in (
            (0, {"data": [values]}),
            (8, {"parameters": {"binary_data_size": 8}}),
            (0, {"parameters": region}),
        ):
            text = json.dumps({"inputs": [{"name": "X", "datatype": datatype, "shape": [1, 2], **fields}], **rest})
            yield bytes([tail]) + text.encode() + bytes(tail)
    yield b'\0{"X": [[1, 2]], "id": "a", "parameters": {"p": NaN}}'


def wire_seeds():
    for datatype in DATATYPES:
        for data in bytes(8), Handle("owner", b"key", 8):
            request = Request("m", [Tensor("X", datatype, (1, 2), data)], 1, ("Y",), "a", {"p": 1})
            entries = (
                wire.pack_request(1, request, request.inputs),
                wire.pack_reply(1, Reply([]), request.inputs, b"k"),
            )
            yield wire.pack_envelope("me", entries)


if __name__ == "__main__":
    target, seeds = {"http": (fuzz_http, http_seeds), "wire": (fuzz_wire, wire_seeds)}[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="inferbus-fuzz-"))
    for index, seed in enumerate(seeds()):
        (corpus / str(index)).write_bytes(seed)
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}/", *sys.argv[2:]], target)
    atheris.Fuzz()
