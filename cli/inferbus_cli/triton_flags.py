"""The flags of tritonserver that are no setting here. Each is accepted with a warning, or refused."""

import argparse
from collections.abc import Iterator

from inferbus.errors import SetupError, quoted

_ONE_LOOP = "a gateway serves every connection from one event loop"
_NO_PINGS = "the gateway answers every ping, sends none, and keeps a connection until it is idle for an hour"
_OWN_POOLS = "each model's process has its own pools, which grow as they are needed"
_NO_LIBRARIES = "Triton's shared libraries are not loaded"
_SWITCHED_OFF = "it belongs to a feature that is switched off"

_BACKEND_CONFIG = ("default-max-batch-size", "tensorrt,plugins", "tensorrt,version-compatible")
_NO_EFFECT = {
    "id": "the server's name is always inferbus",
    "grpc-infer-response-compression-level": "gRPC responses are not compressed",
    "host-policy": "pin a worker with taskset or numactl instead",
    **dict.fromkeys(("http-thread-count", "grpc-infer-thread-count", "buffer-manager-thread-count"), _ONE_LOOP),
    **dict.fromkeys(("grpc-infer-allocation-pool-size", "grpc-max-response-pool-size"), _ONE_LOOP),
    **dict.fromkeys(
        ("grpc-keepalive-time", "grpc-keepalive-timeout", "grpc-keepalive-permit-without-calls"), _NO_PINGS
    ),
    **dict.fromkeys(("grpc-http2-max-pings-without-data", "grpc-http2-max-ping-strikes"), _NO_PINGS),
    **dict.fromkeys(("grpc-http2-min-recv-ping-interval-without-data",), _NO_PINGS),
    **dict.fromkeys(("grpc-max-connection-age", "grpc-max-connection-age-grace"), _NO_PINGS),
    "enable-peer-access": "tensors pass between models through the host's memory",
    "min-supported-compute-capability": "choose the GPUs with --gpus instead",
    **dict.fromkeys(("pinned-memory-pool-byte-size", "cuda-memory-pool-byte-size"), _OWN_POOLS),
    **dict.fromkeys(("cuda-virtual-address-size",), _OWN_POOLS),
    **dict.fromkeys(("backend-directory", "repoagent-directory", "cache-directory"), _NO_LIBRARIES),
    **dict.fromkeys(("sagemaker-address", "sagemaker-port", "sagemaker-safe-port-range"), _SWITCHED_OFF),
    **dict.fromkeys(("sagemaker-thread-count", "vertex-ai-port", "vertex-ai-thread-count"), _SWITCHED_OFF),
    **dict.fromkeys(("vertex-ai-default-model",), _SWITCHED_OFF),
}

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
        if not any(f"{key}=" in entry for key in _BACKEND_CONFIG):
            read = " and ".join(_BACKEND_CONFIG)
            yield f"--backend-config {quoted(entry.partition('=')[0])} has no effect: only {read} have"
