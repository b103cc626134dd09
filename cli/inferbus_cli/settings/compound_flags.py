"""Reads the tritonserver flags that hold several settings, such as --cache-config=local,size=1048576."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from inferbus.system.errors import quoted

M = TypeVar("M", bound=BaseModel)


def _quantiles(text: str) -> list[str]:
    return [pair.partition(":")[0] for pair in text.split(",")]  # Triton's error for each; ours is always 5%


Quantiles = Annotated[tuple[Annotated[float, Field(ge=0, le=1)], ...], BeforeValidator(_quantiles)]


class MetricsConfig(BaseModel, extra="forbid"):
    counter_latencies: bool = True
    histogram_latencies: bool = False
    summary_latencies: bool = False
    summary_quantiles: Quantiles = (0.5, 0.9, 0.95, 0.99, 0.999)


class LocalCache(BaseModel, extra="forbid"):
    size: int = Field(ge=0)


class RedisCache(BaseModel, extra="ignore"):  # Triton's pool sizes and timeouts
    host: str
    port: int = Field(gt=0, le=65535)
    db: int = Field(0, ge=0)
    user: str = ""
    password: str = ""
    ttl: int = Field(24 * 3600, gt=0)
    tls_enabled: bool = False  # any of the files turns it on too
    cacert: str = ""
    cacert_dir: str = ""
    cert: str = ""
    key: str = ""


class TraceConfig(BaseModel, extra="ignore"):
    level: list[Literal["OFF", "TIMESTAMPS", "TENSORS"]] = ["OFF"]
    rate: int = Field(1000, ge=0)
    count: int = Field(-1, ge=-1)
    log_frequency: int = Field(0, ge=0)
    file: str = ""
    mode: Literal["triton", "opentelemetry"] = "triton"
    url: str = ""
    resource: dict[str, str] = {}
    bsp_max_queue_size: int | None = Field(None, gt=0)
    bsp_schedule_delay: int | None = Field(None, gt=0)  # milliseconds
    bsp_max_export_batch_size: int | None = Field(None, gt=0)


class BackendConfig(BaseModel, extra="ignore"):
    default_max_batch_size: int = Field(4, ge=0)
    plugins: str = ""  # these two are TensorRT's
    version_compatible: bool = False


def read_metrics_config(entries: Iterable[str]) -> MetricsConfig:
    return _read("--metrics-config", MetricsConfig, entries)


def read_backend_config(entries: Iterable[str]) -> BackendConfig:
    return _read("--backend-config", BackendConfig, entries)


def read_trace_config(entries: Iterable[str]) -> TraceConfig:
    triples = _split("--trace-config", entries)
    levels = [value.upper() for _, key, value in triples if key == "level"]
    values: dict[str, object] = {key: value for _, key, value in triples}
    values["resource"] = dict(value.partition("=")[::2] for _, key, value in triples if key == "resource")
    return _validated("--trace-config", TraceConfig, values | ({"level": levels} if levels else {}))


def read_cache_config(entries: Iterable[str]) -> LocalCache | RedisCache | None:
    if not (triples := _split("--cache-config", entries)):
        return None
    values: dict[str, object] = {key: value for _, key, value in triples}
    kinds = {kind for kind, _, _ in triples}
    if kinds == {"local"}:
        return _validated("--cache-config", LocalCache, values)
    if kinds == {"redis"}:
        return _validated("--cache-config", RedisCache, values)
    raise ValueError(
        f"--cache-config names the caches {quoted(sorted(kinds))}; expected local or redis, as in local,size=1048576"
    )


def read_resources(entries: Iterable[str]) -> dict[str, int]:
    limits: dict[str, int] = {}
    for entry in entries:
        name, _, rest = entry.partition(":")
        count, *device = rest.split(":")
        if not (name and count.isascii() and count.isdigit() and len(device) <= 1):
            raise ValueError(f"--rate-limit-resource is {quoted(entry)}; expected NAME:COUNT or NAME:COUNT:DEVICE")
        limits[name] = max(limits.get(name, 0), int(count))
        if device:
            limits[f"{name}:{device[0]}"] = int(count)
    return limits


def read_gpu_limits(entries: Iterable[str]) -> dict[int, float]:
    limits: dict[int, float] = {}
    for entry in entries:
        match = re.fullmatch(r"\s*([0-9]{1,4}):([0-9]*\.?[0-9]+)\s*", entry)
        if not match or float(match[2]) > 1:
            raise ValueError(f"--model-load-gpu-limit is {quoted(entry)}; expected GPU:FRACTION, such as 0:0.8")
        limits[int(match[1])] = float(match[2])
    return limits


def _read(flag: str, kind: type[M], entries: Iterable[str]) -> M:
    return _validated(flag, kind, {key: value for _, key, value in _split(flag, entries)})


def _split(flag: str, entries: Iterable[str]) -> list[tuple[str, str, str]]:
    """Each entry is [SCOPE,]KEY=VALUE."""
    triples = []
    for entry in entries:
        left, equals, value = entry.partition("=")
        if not equals:
            # The entry is not shown, since it may be a password that has lost its equals sign.
            raise ValueError(f"{flag} has an entry with no equals sign; expected KEY=VALUE")
        scope, _, key = left.rpartition(",")
        triples.append((scope.strip().lower(), key.strip().lower().replace("-", "_"), value))
    return triples


def _validated(flag: str, kind: type[M], values: dict[str, object]) -> M:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg'].lower()}" for problem in error.errors())
        raise ValueError(f"{flag} has a problem with {'; '.join(problems)}") from None
