"""Reads a worker's GPUs now and then, for Triton's metrics and for the worker's record."""

import asyncio
import contextlib
from collections.abc import Callable

from inferbus.registry.records import GPU_METRICS, CustomMetric
from inferbus.system import tasks
from inferbus.system.errors import InferError
from inferbus_workers.devices.inventory import Devices, GpuDevice
from inferbus_workers.telemetry.custom_metrics import CustomMetrics

_ENERGY = "nv_energy_consumption"
_NOTABLE_SHARE = 0.01  # of a GPU's memory; every process of a cluster hears of a new record


class GpuMonitor:
    def __init__(self, devices: Devices, metrics: CustomMetrics, on_memory_change: Callable[[], None]) -> None:
        self._devices = devices
        self._metrics = metrics
        self._on_memory_change = on_memory_change
        self._first_joules: dict[GpuDevice, float] = {}
        self._announced = {device: device.last_read.used for device in devices.gpus if device.last_read}
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [tasks.spawn(self._follow(device)) for device in self._devices.gpus]

    async def stop(self) -> None:
        await tasks.cancel(*self._tasks)

    async def _follow(self, device: GpuDevice) -> None:
        reported: set[str] = set()
        while True:
            readings = await asyncio.to_thread(self._read, device)  # a driver in trouble can take seconds
            if reported - readings.keys():  # a stale figure would hide a GPU that is lost
                self._metrics.close(device)
            reported = set(readings)
            for name, value in readings.items():
                self._report(device, name, value)
            memory = device.last_read
            if memory and abs(memory.used - self._announced.get(device, 0)) > _NOTABLE_SHARE * memory.total:
                self._announced[device] = memory.used
                self._on_memory_change()
            await asyncio.sleep(self._devices.options.read_every_s)

    def _read(self, device: GpuDevice) -> dict[str, float]:
        gpu = device.gpu
        memory = device.read_memory()
        if not self._devices.options.reports_metrics:
            return {}
        joules = gpu.energy_joules()
        readings = {
            "nv_gpu_utilization": gpu.utilization(),
            "nv_gpu_memory_total_bytes": memory.total if memory else None,
            "nv_gpu_memory_used_bytes": memory.used if memory else None,
            "nv_gpu_power_usage": gpu.power_watts(),
            "nv_gpu_power_limit": gpu.power_limit_watts(),
            _ENERGY: None if joules is None else joules - self._first_joules.setdefault(device, joules),
        }
        return {name: value for name, value in readings.items() if value is not None}

    def _report(self, device: GpuDevice, name: str, value: float) -> None:
        metric = CustomMetric(
            name=name,
            description=GPU_METRICS[name],
            kind="counter" if name == _ENERGY else "gauge",
            labels={"gpu_uuid": device.gpu.uuid},
        )
        with contextlib.suppress(InferError):  # models' own metrics have taken the name, or every series
            self._metrics.update(self._metrics.open(metric.model_dump_json(), device), "set", value)
