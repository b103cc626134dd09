"""Makes a worker from its settings."""

import os
from pathlib import Path

from inferbus.bus.base import Bus, ContentStore
from inferbus.registry.base import Registry
from inferbus.registry.fleet_records import read_labels
from inferbus.system.host import usable_cores
from inferbus.system.urls import tls_context
from inferbus.transfer.pool import Pool
from inferbus_cli.settings.compound_flags import (
    LocalCache,
    RedisCache,
    read_backend_config,
    read_gpu_limits,
    read_metrics_config,
    read_resources,
)
from inferbus_cli.settings.server import ModelSettings
from inferbus_workers.backends.base import DEFAULT_MAX_BATCH_VARIABLE, PLUGINS_VARIABLE, VERSION_COMPATIBLE_VARIABLE
from inferbus_workers.cache.stores import LocalStore, RedisStore, Store
from inferbus_workers.devices.inventory import DeviceOptions
from inferbus_workers.environments.cache import cache_home
from inferbus_workers.environments.variables import give_to_models
from inferbus_workers.loading.building import LoadOptions
from inferbus_workers.sources.cache import ModelCache
from inferbus_workers.sources.catalog import SourceOptions
from inferbus_workers.worker import FleetOptions, Worker, WorkerOptions


def new_worker(
    settings: ModelSettings, bus: Bus, registry: Registry, pool: Pool, content: ContentStore | None = None
) -> Worker:
    backends = read_backend_config(settings.backend_config)
    os.environ[DEFAULT_MAX_BATCH_VARIABLE] = str(backends.default_max_batch_size)
    os.environ[PLUGINS_VARIABLE] = backends.plugins
    os.environ[VERSION_COMPATIBLE_VARIABLE] = str(backends.version_compatible)
    give_to_models(settings.model_env)
    options = WorkerOptions(
        SourceOptions(settings.model_repository, _model_cache(settings), settings.cloud_identity, content),
        settings.cores or usable_cores(),
        settings.model_control_mode,
        settings.repository_poll_secs,
        LoadOptions(
            settings.model_config_name,
            settings.model_load_thread_count,
            settings.model_load_retry_count,
            settings.load_on_demand,
        ),
        completes_configs=not (settings.disable_auto_complete_config or settings.strict_model_config),
        call_timeout_s=settings.request_timeout_secs,
        hang_timeout_s=settings.hang_timeout_secs,
        load_timeout_s=settings.load_timeout_secs,
        resource_limits=None if settings.rate_limit == "off" else read_resources(settings.rate_limit_resource),
        cache=_store(settings.cache()),
        summarises_latency=read_metrics_config(settings.metrics_config).summary_latencies,
        devices=_device_options(settings),
        tracing=settings.trace_options(),
        fleet=FleetOptions(
            settings.placement, read_labels(settings.labels), settings.model_memory, settings.idle_unload_secs
        ),
    )
    return Worker(bus, registry, pool, options)


def _device_options(settings: ModelSettings) -> DeviceOptions:
    return DeviceOptions(
        settings.gpus,
        settings.gpu_models_on_cpu,
        keeps_reload_room=settings.gpu_reload_room and settings.model_control_mode != "none",
        usable_shares=read_gpu_limits(settings.model_load_gpu_limit),
        shares_fairly=settings.device_sharing,
        reports_metrics=settings.allow_gpu_metrics,
        read_every_s=settings.metrics_interval_ms / 1000,
    )


def _model_cache(settings: ModelSettings) -> ModelCache:
    tritons = (os.environ.get(f"TRITON_{cloud}_MOUNT_DIRECTORY") for cloud in ("AWS", "GCS", "AZURE"))
    chosen = settings.model_cache_dir or next(filter(None, tritons), "")
    return ModelCache(Path(chosen) if chosen else cache_home() / "models", settings.model_cache_bytes)


def _store(cache: LocalCache | RedisCache | None) -> Store | None:
    if isinstance(cache, RedisCache):
        password = cache.password or os.environ.get("TRITONCACHE_REDIS_PASSWORD", "")
        user = cache.user or os.environ.get("TRITONCACHE_REDIS_USERNAME", "")
        return RedisStore(cache.host, cache.port, cache.db, user, password, cache.ttl, _tls_options(cache))
    return LocalStore(cache.size) if cache else None


def _tls_options(cache: RedisCache) -> dict[str, str] | None:
    files = {"ssl_ca_certs": cache.cacert, "ssl_ca_path": cache.cacert_dir}
    files |= {"ssl_certfile": cache.cert, "ssl_keyfile": cache.key}
    if not (cache.tls_enabled or any(files.values())):
        return None
    tls_context(cache.cacert, cache.cert, cache.key)  # fail now, rather than miss for ever
    return {option: path for option, path in files.items() if path}
