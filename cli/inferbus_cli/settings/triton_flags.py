"""The flags of tritonserver that are no setting here. Each is accepted with a warning, or refused."""

import argparse
from collections.abc import Iterator

from inferbus.system.errors import SetupError, quoted

_BACKEND_CONFIG = ("default-max-batch-size", "tensorrt,plugins", "tensorrt,version-compatible")
_FLAGS_BY_REASON = {
    "the server's name is always inferbus": "id",
    "gRPC responses are not compressed": "grpc-infer-response-compression-level",
    "pin a worker with taskset or numactl instead": "host-policy",
    "a gateway serves every connection from one event loop": """
        http-thread-count grpc-infer-thread-count buffer-manager-thread-count grpc-infer-allocation-pool-size
        grpc-max-response-pool-size""",
    "the gateway answers every ping, sends none, and keeps a connection until it is idle for an hour": """
        grpc-keepalive-time grpc-keepalive-timeout grpc-keepalive-permit-without-calls grpc-http2-max-pings-without-data
        grpc-http2-max-ping-strikes grpc-http2-min-recv-ping-interval-without-data grpc-max-connection-age
        grpc-max-connection-age-grace""",
    "tensors pass between models through the host's memory": "enable-peer-access",
    "choose the GPUs with --gpus instead": "min-supported-compute-capability",
    "each model's process has its own pools, which grow as they are needed": """
        pinned-memory-pool-byte-size cuda-memory-pool-byte-size cuda-virtual-address-size""",
    "Triton's shared libraries are not loaded": "backend-directory repoagent-directory cache-directory",
    "it belongs to a feature that is switched off": """
        sagemaker-address sagemaker-port sagemaker-safe-port-range sagemaker-thread-count vertex-ai-port
        vertex-ai-thread-count vertex-ai-default-model""",
}
_NO_EFFECT = {name: reason for reason, names in _FLAGS_BY_REASON.items() for name in names.split()}

# Going on without these would change who gets in, or what is answered.
_REFUSED = {
    **dict.fromkeys(("allow-sagemaker", "allow-vertex-ai"), "call the KServe v2 routes instead"),
    "model-namespacing": "give each model a name that no other repository uses",
}
_OFF = ("false", "off", "0")


def add_triton_flags(parser: argparse.ArgumentParser) -> None:
    for name in (*_NO_EFFECT, *_REFUSED):
        parser.add_argument(f"--{name}", dest=name, action="append", nargs="?", const="true", help=argparse.SUPPRESS)


def warnings_for(flags: argparse.Namespace) -> Iterator[str]:
    for name, way_forward in _REFUSED.items():
        if any(value.lower() not in _OFF for value in getattr(flags, name) or ()):
            raise SetupError(f"--{name} is not supported, and ignoring it would not be safe; {way_forward}")
    yield from (f"--{name} has no effect: {why}" for name, why in _NO_EFFECT.items() if getattr(flags, name))
    for entry in getattr(flags, "backend_config", None) or ():
        if not any(f"{key}=" in entry.lower().replace("_", "-") for key in _BACKEND_CONFIG):
            read = " and ".join(_BACKEND_CONFIG)
            yield f"--backend-config {quoted(entry.partition('=')[0])} has no effect: only {read} have"
