import http.client
import json
import queue
import time
from typing import NamedTuple

import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from kit.processes import INFERBUS, PATIENCE_S, Process, eventually

CLIENTS = {"http": tritonclient.http, "json": tritonclient.http, "grpc": tritonclient.grpc}


class Answer(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server(Process):
    """`inferbus serve`, `up` or `gateway`, on free ports. Each `up` is a new cluster, unless its state is named."""

    def __init__(self, command, folder, *flags, prefix=(), **variables):
        name = f"{command}-{time.monotonic_ns()}"
        self.cluster_file = folder / f"{name}.json"
        ports = [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
        variables["INFERBUS_CLUSTER_FILE"] = str(self.cluster_file)
        variables.setdefault("XDG_STATE_HOME", str(folder / f"{name}.state"))
        super().__init__([*prefix, *INFERBUS, command, *ports, *flags], folder / f"{name}.log", **variables)

    def __enter__(self):
        try:
            addresses = self.wait_for_log(r"HTTP +https?://(\S+)\ngRPC +(\S+).*\nmetrics +http://(\S+)/metrics")
        except BaseException:
            self.stop()
            raise
        self.http, self.grpc, self.metrics = addresses.groups()
        return self

    @property
    def nats_url(self):
        return json.loads(self.cluster_file.read_text())["nats"]

    def client(self, protocol):
        if protocol == "grpc":
            return tritonclient.grpc.InferenceServerClient(self.grpc)
        return tritonclient.http.InferenceServerClient(self.http, network_timeout=PATIENCE_S)

    def infer(self, model, inputs, protocol="http", outputs=None, classes=0, **options):
        """Call a model through the stock client, and give its outputs by name."""
        binary = {"binary_data": False} if protocol == "json" else {}
        if outputs is not None:
            options["outputs"] = [
                CLIENTS[protocol].InferRequestedOutput(n, class_count=classes, **binary) for n in outputs
            ]
        with self.client(protocol) as client:
            return arrays_of(client.infer(model, as_inputs(inputs, protocol), **options))

    def stream(self, **headers):
        return Stream(self.client("grpc"), headers)

    def send(self, method, path, body=None, headers=None, address=None):
        connection = http.client.HTTPConnection(address or self.http, timeout=PATIENCE_S)
        try:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, dict(response.getheaders()), response.read())
        finally:
            connection.close()

    def get(self, path):
        return self.send("GET", path)

    def post(self, path, body=None, headers=None):
        return self.send("POST", path, body, headers)

    def statistics(self, model):
        return self.get(f"/v2/models/{model}/stats").json["model_stats"][0]

    def metric(self, name, **labels):
        """The sum of the samples with these labels, or None if there are none."""
        page = self.send("GET", "/metrics", address=self.metrics).body.decode()
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        named = [sample for sample in samples if sample.name in (name, f"{name}_total")]
        values = [sample.value for sample in named if labels.items() <= sample.labels.items()]
        return sum(values) if values else None

    def wait_for_pending(self, model, count):
        eventually(lambda: self.metric("nv_inference_pending_request_count", model=model) == count)


class Stream:
    """A gRPC stream of the stock client. A response is read as its Y, or as the error that it is."""

    def __init__(self, client, headers):
        self._client, self._responses = client, queue.Queue()
        client.start_stream(lambda result, error: self._responses.put(error or result), headers=headers)

    def send(self, model, x, **options):
        self._client.async_stream_infer(model, as_inputs({"X": x}, "grpc"), **options)

    def next_result(self):
        return self._responses.get(timeout=PATIENCE_S)

    def next(self):
        result = self.next_result()
        return result if isinstance(result, Exception) else result.as_numpy("Y")

    def take(self, count):
        """The next values of Y, which must have one element."""
        return [y.item() if isinstance(y, np.ndarray) else y for y in (self.next() for _ in range(count))]

    def finish(self):
        """Close the sending side, and give all that has not been read."""
        self._client.stop_stream()
        return self.take(self._responses.qsize())

    def cancel(self):
        self._client.stop_stream(cancel_requests=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cancel()
        self._client.close()


def serving(command, repository, *flags, **variables):
    return Server(command, repository.parent, f"--model-repository={repository}", *flags, **variables)


def as_inputs(arrays, protocol):
    inputs = []
    for name, array in arrays.items():
        inputs.append(CLIENTS[protocol].InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, **({"binary_data": False} if protocol == "json" else {}))
    return inputs


def arrays_of(result):
    response = result.get_response()
    names = (
        [o["name"] for o in response["outputs"]] if isinstance(response, dict) else [o.name for o in response.outputs]
    )
    return {name: result.as_numpy(name) for name in names}


def floats(*rows):
    return np.array(rows, np.float32)


def json_request(*row, **fields):
    return {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1, len(row)], "data": row}], **fields}
