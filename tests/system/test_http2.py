"""The gRPC port, against two independent HTTP/2 implementations: grpc's own, and h2."""

import contextlib
import socket

import grpc
import h2.connection
import h2.events
import h2.settings
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from kit.processes import PATIENCE_S, eventually
from kit.repository import BATCHED, add_python
from kit.server import floats, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("http2") / "models"
    add_python(repository, "echo", config=BATCHED + "dynamic_batching {}")
    with serving("serve", repository, "--max-request-bytes=1000000") as running:
        yield running


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


@pytest.fixture
def connection(server):
    host, port = server.grpc.split(":")
    with socket.create_connection((host, int(port)), PATIENCE_S) as connected:
        yield connected


def request_of(*values, **parameters):
    message = service_pb2.ModelInferRequest(model_name="echo")
    message.inputs.add(name="X", datatype="FP32", shape=[1, len(values)]).contents.fp32_contents.extend(values)
    for key, value in parameters.items():
        message.parameters[key].string_param = value
    return message


def values_in(response):
    return np.frombuffer(response.raw_output_contents[0], np.float32).tolist()


@pytest.mark.parametrize("compression", list(grpc.Compression))
def test_typed_contents_arrive_under_any_compression_and_metadata(stub, compression):
    metadata = [("note", "x" * 7000), ("blob-bin", b"\0\xff")]
    assert values_in(stub.ModelInfer(request_of(*[7] * 500), compression=compression, metadata=metadata)) == [7] * 500


def test_a_thousand_cancellations_leave_the_connection_usable(stub):
    calls = [stub.ModelInfer.future(request_of(number)) for number in range(2000)]
    for call in calls[::2]:
        call.cancel()
    assert [values_in(call.result()) for call in calls[1::2]] == [[number] for number in range(1, 2000, 2)]


def test_a_deadline_reaches_the_model(stub, gate):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request_of(1, **gate.parameters), timeout=3)
    assert caught.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    gate.wait_until("cancelled")


def test_a_message_past_the_limit_fails_alone(stub):
    with pytest.raises(grpc.RpcError, match="max-request-bytes") as caught:
        stub.ModelInfer(request_of(*[0] * 300_000))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert values_in(stub.ModelInfer(request_of(1))) == [1]


def test_a_peer_with_a_tiny_window_and_padded_frames_is_served(connection):
    peer, message = h2.connection.H2Connection(), request_of(*range(300)).SerializeToString()
    peer.initiate_connection()
    peer.update_settings(
        {h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 10, h2.settings.SettingCodes.HEADER_TABLE_SIZE: 0}
    )
    path = "/inference.GRPCInferenceService/ModelInfer"
    head = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "test", "long": "~" * 20_000}
    peer.send_headers(1, list(head.items()))
    peer.send_data(1, b"\0\0", pad_length=9)
    peer.send_data(1, len(message).to_bytes(3) + message, end_stream=True)
    body, trailers = b"", None
    while trailers is None:
        for byte in peer.data_to_send():
            connection.sendall(bytes([byte]))
        for event in peer.receive_data(connection.recv(65536)):  # h2 raises if a window is overrun
            if isinstance(event, h2.events.DataReceived):
                body += event.data
                peer.acknowledge_received_data(event.flow_controlled_length, 1)
            elif isinstance(event, h2.events.TrailersReceived):
                trailers = dict(event.headers)
    assert trailers == {b"grpc-status": b"0"}
    assert values_in(service_pb2.ModelInferResponse.FromString(body[5:])) == list(range(300))


def test_a_peer_that_pings_but_takes_no_answer_is_dropped(repository):
    add_python(repository, "echo")
    peer, message = h2.connection.H2Connection(), request_of(1).SerializeToString()
    peer.initiate_connection()
    peer.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 0})
    path = "/inference.GRPCInferenceService/ModelInfer"
    peer.send_headers(1, [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "test")])
    peer.send_data(1, b"\0" + len(message).to_bytes(4) + message, end_stream=True)

    def is_dropped():
        peer.ping(bytes(8))
        with contextlib.suppress(ConnectionError):
            connection.sendall(peer.data_to_send())
            return not connection.recv(65536)
        return True

    with serving("serve", repository, "--client-timeout-secs=1") as server:
        host, port = server.grpc.split(":")
        with socket.create_connection((host, int(port)), PATIENCE_S) as connection:
            eventually(is_dropped, 10)


def test_a_peer_that_takes_no_answers_cannot_have_them_pile_up(repository):
    add_python(repository, "echo")
    peer, message = h2.connection.H2Connection(), request_of(1, do="swell").SerializeToString()
    peer.initiate_connection()
    peer.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 0})
    path = "/inference.GRPCInferenceService/ModelInfer"
    for stream in range(1, 2 * 40, 2):
        peer.send_headers(stream, [(":method", "POST"), (":scheme", "http"), (":path", path), (":authority", "test")])
        peer.send_data(stream, b"\0" + len(message).to_bytes(4) + message, end_stream=True)
    with serving("serve", repository) as server:
        host, port = server.grpc.split(":")
        with socket.create_connection((host, int(port)), PATIENCE_S) as connection:
            connection.sendall(peer.data_to_send())
            statuses = []
            while len(statuses) < 40:
                events = peer.receive_data(connection.recv(65536))
                statuses += [
                    dict(e.headers).get(b"grpc-status") for e in events if isinstance(e, h2.events.ResponseReceived)
                ]
    assert statuses == [None] * 32 + [b"8"] * 8


def test_plain_http_is_told_that_it_has_the_wrong_port(server):
    assert b"gRPC" in server.send("GET", "/v2/health/ready", address=server.grpc).body


def test_nonsense_ends_only_its_own_connection(server, connection):
    connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 64)
    while connection.recv(65536):
        pass
    assert server.infer("echo", {"X": floats([1])}, "grpc")["Y"].item() == 1
