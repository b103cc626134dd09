"""Triton's protobuf messages. They come from tritonclient, because a second copy could not share a process with it."""

import importlib
import importlib.util
import sys
from typing import Any

__all__ = ["Message", "model_config_pb2", "service_pb2"]

Message = Any  # tritonclient ships no stubs

_PACKAGE = "tritonclient.grpc"


def _import_alone(name: str) -> Any:
    """Without running the package, which would load gRPC's C library and a client. It can still be imported later."""
    if _PACKAGE in sys.modules or (package := importlib.util.find_spec(_PACKAGE)) is None:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(package)
    try:
        return importlib.import_module(f"{_PACKAGE}.{name}")
    finally:
        del sys.modules[_PACKAGE]


model_config_pb2, service_pb2 = _import_alone("model_config_pb2"), _import_alone("service_pb2")
