"""Triton's protobuf messages. They come from tritonclient, because a second copy could not share a process with it."""

from typing import Any

from tritonclient.grpc import model_config_pb2, service_pb2

__all__ = ["Message", "model_config_pb2", "service_pb2"]

Message = Any  # tritonclient ships no stubs
