"""Every server setting. Each field is a flag, and an INFERBUS_ variable of the same name."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

Port = Annotated[int, Field(ge=0, le=65535)]

LOOPBACK = "127.0.0.1"
ABANDONED_WORK_S = 1.0  # how long a worker drains once its own gateway has


class Common(BaseModel):
    exit_timeout_secs: float = Field(30, ge=0, description="how long to let accepted requests finish at shutdown")
    tensor_memory_bytes: int = Field(
        0, ge=0, description="shared memory that one process may fill with large tensors; 0 is half the machine's"
    )
    log_verbose: int = Field(0, ge=0, description="1 or more also shows models' verbose messages")


class Front(Common):
    http_address: str = Field(LOOPBACK, description="address for HTTP")
    http_port: Port = Field(8000, description="port for HTTP")
    grpc_address: str = Field(LOOPBACK, description="address for gRPC")
    grpc_port: Port = Field(8001, description="port for gRPC")
    metrics_address: str = Field("", description="address for Prometheus metrics; that of HTTP if not given")
    metrics_port: Port = Field(8002, description="port for Prometheus metrics")
    allow_http: bool = Field(True, description="serve HTTP")
    allow_grpc: bool = Field(True, description="serve gRPC")
    allow_metrics: bool = Field(True, description="serve metrics")
    strict_readiness: bool = Field(True, description="be ready only while every model that was asked for is")
    max_request_bytes: int = Field(2**30, gt=0, description="the largest request, after inflating")
    request_timeout_secs: float = Field(
        300, gt=0, le=7 * 24 * 3600, description="how long a request may take, unless it has a gRPC deadline"
    )


class Models(Common):
    model_repository: list[Path] = Field(min_length=1, description="a folder of models; may be repeated")
    model_control_mode: Literal["none", "explicit"] = Field(
        "none", description="none loads every model, and explicit only those of --load-model"
    )
    load_model: list[str] = Field([], description="a model to load in explicit mode, or * for all; may be repeated")
    exit_on_error: bool = Field(True, description="stop if a model cannot load")
    cores: int = Field(0, ge=0, description="CPU cores for each worker's models; 0 is its share of those available")

    @model_validator(mode="after")
    def _check_load_model(self) -> Self:
        if self.load_model and self.model_control_mode != "explicit":
            raise ValueError("--load-model needs --model-control-mode=explicit")
        return self

    def models_to_load(self) -> list[str] | None:
        """None is all of them."""
        return self.load_model if self.model_control_mode == "explicit" and "*" not in self.load_model else None


class Brokers(BaseModel):
    nats: str = Field("", description="NATS URLs, with commas between; that of a running `inferbus up` if not given")
    redis: str = Field("", description="Redis URL; that of a running `inferbus up` if not given")


class ServeSettings(Front, Models):
    """Serve a model repository from one process, with no broker."""


class GatewaySettings(Front, Brokers):
    """Take HTTP and gRPC requests, and publish them for a cluster's workers."""

    min_workers: int = Field(1, ge=1, description="how many workers must have started before the gateway is ready")


class WorkerSettings(Models, Brokers):
    """Load a model repository, and serve a cluster's queues."""


class UpSettings(Front, Models):
    """Run a whole cluster on this machine: NATS, Redis, a gateway and workers."""

    workers: int = Field(1, ge=1, le=1024, description="how many workers to run")
    nats_port: Port = Field(0, description="port for NATS, on loopback; 0 picks a free one")
    redis_port: Port = Field(0, description="port for Redis, on loopback; 0 picks a free one")
