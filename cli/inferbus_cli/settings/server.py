"""Every server setting. Each field is a flag, and an INFERBUS_ variable of the same name."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, IPvAnyNetwork, model_validator

from inferbus.registry.fleet_records import read_labels
from inferbus.system.sizes import read_size
from inferbus_cli.settings import compound_flags
from inferbus_cli.settings.access import Access
from inferbus_cli.settings.brokers import Brokers, Producers
from inferbus_cli.settings.compound_flags import LocalCache, RedisCache
from inferbus_cli.settings.tracing import Tracing


def _checked_pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None


def _switch_as_number(value: object) -> object:
    return {"true": 1, "on": 1, "false": 0, "off": 0}.get(str(value).lower(), value)


def _checked_labels(text: str) -> str:
    read_labels(text)
    return text


AnyCase = BeforeValidator(lambda value: str(value).lower())
Level = Annotated[int, BeforeValidator(_switch_as_number)]
Port = Annotated[int, Field(ge=0, le=65535)]
Size = Annotated[int, BeforeValidator(lambda value: read_size(str(value)))]
Pattern = Annotated[str, AfterValidator(_checked_pattern)]
Repository = Annotated[str, BeforeValidator(str), Field(min_length=1)]

_REPOSITORY = "a folder of models, or one at s3://, gs:// or as://; may be repeated"
LOOPBACK = "127.0.0.1"
ABANDONED_WORK_S = 1.0  # how long a worker drains once its own gateway has
STOP_MARGIN_S = 20  # beyond draining, for models to finalize
DATA_VARIABLE = "INFERBUS_GATEWAY_DATA"  # under `up`: the folder of the cluster
MEMBER_VARIABLE = "INFERBUS_GATEWAY_MEMBER"  # under --gateways: the number of a process, and its counters' descriptor

_PLACEMENT = "leave the models that this host cannot run to other workers, instead of failing"


class Common(Tracing, protected_namespaces=(), defer_build=True):  # a process uses only one kind
    exit_timeout_secs: float = Field(30, ge=0, description="how long to let accepted requests finish at shutdown")
    request_timeout_secs: float = Field(
        300, gt=0, le=7 * 24 * 3600, description="how long a request with no gRPC deadline, or a BLS call, may take"
    )
    tensor_memory_bytes: int = Field(
        0, ge=0, description="shared memory that one process may fill with large tensors; 0 is half the machine's"
    )
    log_verbose: Level = Field(0, ge=0, description="1 or more also shows models' verbose messages")
    log_info: bool = Field(True, description="log information")
    log_warning: bool = Field(True, description="log warnings")
    log_error: bool = Field(True, description="log errors")
    log_format: Literal["default", "ISO8601", "json"] = Field("default", description="default, ISO8601 or json")
    log_file: str = Field("", description="a file to append the log to; standard error if not given")
    log_error_text: bool = Field(False, description="log the messages of models' errors, which may quote tensors")
    log_model_output: Literal["records", "raw"] = Field(
        "records", description="raw passes on what models print as it is, so that it could imitate a record"
    )
    allow_debuggers: bool = Field(False, description="let its user's other processes, models too, read its memory")
    metrics_config: list[str] = Field(
        [], description="counter_latencies, summary_latencies, summary_quantiles or histogram_latencies, as KEY=VALUE"
    )

    @model_validator(mode="after")
    def _check_metrics_config(self) -> Self:
        compound_flags.read_metrics_config(self.metrics_config)
        return self


class FrontendSettings(Access, Common):
    gateways: int = Field(1, ge=1, le=256, description="how many processes share the ports; not for `serve`")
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
    max_request_bytes: int = Field(2**30, gt=0, description="the largest request")
    max_inflated_bytes: int = Field(2**28, gt=0, description="the largest compressed request, once inflated")
    max_tensors: int = Field(4096, ge=1, le=4096, description="the most inputs, or outputs, that a request may name")
    max_nesting: int = Field(32, ge=1, le=32, description="the most dimensions of an input, or depth of its JSON lists")
    max_queued_requests: int = Field(65536, ge=1, le=65536, description="the most unanswered requests for one model")
    max_queued_bytes: int = Field(
        0, ge=0, description="the most bytes of unanswered inputs for one model; 0 is a quarter of the tensor memory"
    )
    max_total_queued_bytes: int = Field(
        0, ge=0, description="the most bytes of all unanswered and arriving requests; 0 is the tensor memory"
    )
    client_timeout_secs: float = Field(60, gt=0, description="how long a client may stall while it sends or reads")
    trust_peers: list[IPvAnyNetwork] = Field(
        [], description="a network, beyond loopback, that may load overrides and use shared memory; may be repeated"
    )
    reuse_http_port: bool = Field(False, description="let other processes listen on the HTTP port too")
    reuse_grpc_port: bool = Field(False, description="let other processes listen on the gRPC port too")
    http_header_forward_pattern: Pattern = Field("", description="HTTP headers that match become request parameters")
    grpc_header_forward_pattern: Pattern = Field("", description="gRPC headers that match become request parameters")
    allow_cpu_metrics: bool = Field(True, description="report this host's CPU and memory")


class ModelSettings(Common):
    model_repository: list[Repository] = Field([], description=f"{_REPOSITORY}. With none, the fleet's are served")
    model_cache_dir: str = Field("", description="where fetched models are kept; ~/.cache/inferbus/models if not given")
    model_cache_bytes: int = Field(
        20 * 2**30, ge=0, description="the size of that folder, beyond which models that are not in use are removed"
    )
    cloud_identity: bool = Field(
        False, description="where a bucket has no credentials, ask the cloud's metadata service for this machine's"
    )
    model_control_mode: Annotated[Literal["none", "poll", "explicit"], AnyCase] = Field(
        "none",
        description="none loads every model, poll also follows changes, and explicit loads only what is asked for",
    )
    repository_poll_secs: float = Field(15, gt=0, description="how often poll mode looks for changes")
    load_model: list[str] = Field([], description="a model to load in explicit mode, or * for all; may be repeated")
    exit_on_error: bool = Field(True, description="stop if a model cannot load")
    cores: int = Field(0, ge=0, description="CPU cores for each worker's models; 0 is its share of those available")
    hang_timeout_secs: float = Field(
        600, ge=0, description="replace an instance that is this long in one batch; 0 never"
    )
    load_timeout_secs: float = Field(
        1800, ge=0, description="fail a load whose instances take this long to start and warm up; 0 never"
    )
    model_config_name: str = Field("", description="prefer each model's configs/NAME.pbtxt to its config.pbtxt")
    model_load_thread_count: int = Field(4, ge=1, description="how many models may load at once")
    model_load_retry_count: int = Field(0, ge=0, description="how often to try again a model that cannot load")
    disable_auto_complete_config: bool = Field(False, description="take each config as it is written")
    strict_model_config: bool = Field(False, description="the same as --disable-auto-complete-config")
    backend_config: list[str] = Field(
        [],
        description="default-max-batch-size=N for configs that are completed, and two settings of TensorRT",
    )
    cache_config: list[str] = Field(
        [], description="the response cache: local,size=BYTES, or redis,host=HOST and redis,port=PORT; may be repeated"
    )
    response_cache_byte_size: int = Field(0, ge=0, description="the same as --cache-config local,size=")
    rate_limit: Annotated[Literal["off", "execution_count"], AnyCase] = Field(
        "off", description="execution_count limits resources"
    )
    model_env: list[Annotated[str, Field(pattern=r"^[^=\x00]+(=[^\x00]*)?$")]] = Field(
        [], description="a variable for models, as NAME=VALUE, or a withheld one's NAME or pattern; may be repeated"
    )
    rate_limit_resource: list[str] = Field([], description="how much there is of a resource, as NAME:COUNT[:GPU]")
    placement: bool = Field(False, description=_PLACEMENT)
    labels: Annotated[str, AfterValidator(_checked_labels)] = Field(
        "", description="what this host offers to models that ask, as KEY=VALUE with commas between"
    )
    model_memory: Size = Field(0, ge=0, description="host memory for each worker's models, such as 8GiB; 0 is no limit")
    load_on_demand: bool = Field(False, description="load a model when a request comes for it, unless it is pinned")
    idle_unload_secs: float = Field(900, ge=0, description="unload a model on demand after this long unused; 0 never")
    gpus: str = Field("auto", description="the GPUs to use: auto, all, none, or numbers or UUIDs with commas between")
    gpu_models_on_cpu: bool = Field(False, description="run KIND_GPU instances on the CPU where their GPU is lacking")
    gpu_reload_room: bool = Field(True, description="keep GPU memory free for a reload, in poll and explicit mode")
    model_load_gpu_limit: list[str] = Field(
        [], description="the share of a GPU's memory that loads may fill, as GPU:FRACTION; may be repeated"
    )
    device_sharing: bool = Field(True, description="order and size batches for the more urgent models on a device")
    allow_gpu_metrics: bool = Field(True, description="report the workers' GPUs")
    metrics_interval_ms: float = Field(2000, ge=1, description="how often the GPUs are read")

    @model_validator(mode="after")
    def _check_load_model(self) -> Self:
        if self.load_model and self.model_control_mode != "explicit":
            raise ValueError("--load-model needs --model-control-mode=explicit")
        return self

    @model_validator(mode="after")
    def _check_compound_flags(self) -> Self:
        compound_flags.read_backend_config(self.backend_config)
        compound_flags.read_resources(self.rate_limit_resource)
        compound_flags.read_gpu_limits(self.model_load_gpu_limit)
        self.cache()
        return self

    def cache(self) -> LocalCache | RedisCache | None:
        older = [f"local,size={self.response_cache_byte_size}"] if self.response_cache_byte_size else []
        return compound_flags.read_cache_config([*older, *self.cache_config])

    def models_to_load(self) -> list[str] | None:
        """None is all of them."""
        return self.load_model if self.model_control_mode == "explicit" and "*" not in self.load_model else None


class State(BaseModel):
    ephemeral: bool = Field(False, description="run a throwaway server, which reads no state and keeps none")


class ServeSettings(State, FrontendSettings, ModelSettings):
    """Serve a model repository from one process, with no broker."""

    model_repository: list[Repository] = Field(min_length=1, description=_REPOSITORY)

    @model_validator(mode="after")
    def _check_gateways(self) -> Self:
        if self.gateways > 1:
            raise ValueError("--gateways needs a queue between processes; run `inferbus up` with the same flags")
        return self


class Probes(BaseModel):
    health_port: Port = Field(0, description="port for /v2/health/live and /v2/health/ready, with no TLS; 0 is none")
    health_address: str = Field(LOOPBACK, description="address for that port")


class JobLimits(BaseModel):
    job_bytes_per_owner: int = Field(
        64 * 2**30, ge=0, description="rows and results that one owner's jobs may hold before it is refused; 0 is any"
    )


class GatewaySettings(Probes, JobLimits, FrontendSettings, Brokers):
    """Take HTTP and gRPC requests, and publish them for a cluster's workers."""

    min_workers: int = Field(
        1,
        ge=0,
        description="how many workers must have started before the gateway is ready; with 0, requests wait for one",
    )


class WorkerSettings(Probes, JobLimits, ModelSettings, Brokers):
    """Serve a cluster's queues, with a model repository or with the fleet's models."""

    placement: bool = Field(True, description=_PLACEMENT)


class UpSettings(State, Producers, JobLimits, FrontendSettings, ModelSettings):
    """Run a whole cluster on this machine: NATS, Redis, a gateway and workers."""

    workers: int = Field(1, ge=1, le=1024, description="how many workers to run")
    nats_port: Port = Field(0, description="port for NATS, on loopback; 0 is that of the last run, or a free one")
    redis_port: Port = Field(0, description="port for Redis, on loopback; 0 is that of the last run, or a free one")
    data_dir: str = Field(
        "", description="where keys, pushed models, rollouts and jobs are kept; in ~/.local/state/inferbus if not given"
    )
    storage_key_file: str = Field(
        "", description="encrypt jobs and stored models with the key in this file, which is made if it is not there"
    )

    @model_validator(mode="after")
    def _check_ephemeral(self) -> Self:
        if self.ephemeral and self.data_dir:
            raise ValueError("give --ephemeral or --data-dir, not both")
        return self
