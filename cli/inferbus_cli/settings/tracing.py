"""The flags of tracing, which gateways and workers share."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

from inferbus.tracing.settings import TraceOptions
from inferbus_cli.settings.compound_flags import TraceConfig, read_trace_config


class Tracing(BaseModel):
    trace_config: list[str] = Field([], description="a setting of tracing, as [MODE,]KEY=VALUE; may be repeated")
    trace_level: list[str] = Field([], description="the same as --trace-config level=")
    trace_rate: str = Field("", description="the same as --trace-config rate=")
    trace_count: str = Field("", description="the same as --trace-config count=")
    trace_file: str = Field("", description="the same as --trace-config triton,file=")
    trace_log_frequency: str = Field("", description="the same as --trace-config triton,log-frequency=")

    @model_validator(mode="after")
    def _check_tracing(self) -> Self:
        self.tracing()
        return self

    def tracing(self) -> TraceConfig:
        older = {key: getattr(self, f"trace_{key}") for key in ("rate", "count", "file", "log_frequency")}
        entries = [f"{key}={value}" for key, value in older.items() if value]
        return read_trace_config([*entries, *(f"level={x}" for x in self.trace_level), *self.trace_config])

    def trace_options(self) -> TraceOptions:
        config = self.tracing()
        return TraceOptions(
            tuple(config.level),
            config.rate,
            config.count,
            config.log_frequency,
            config.file,
            exports=config.mode == "opentelemetry",
            url=config.url if "://" in config.url or not config.url else f"http://{config.url}",
            resource=config.resource,
            batching={key.removeprefix("bsp_"): value for key, value in config if key.startswith("bsp_") and value},
        )
