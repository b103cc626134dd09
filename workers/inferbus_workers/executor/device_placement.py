"""Finds a model version its place on the worker's devices, and holds its claims to GPU memory."""

import logging
from collections import Counter
from collections.abc import Collection

from inferbus.system import tasks
from inferbus.system.errors import quoted
from inferbus_workers.devices.groups import cpu_group_like, leave_gpu, settle_groups
from inferbus_workers.devices.inventory import Devices, GpuDevice
from inferbus_workers.devices.memory import Claim, DoesNotFit
from inferbus_workers.executor.plan import Instance, Planner, ProcessPlan
from inferbus_workers.executor.process import InstanceProcess
from inferbus_workers.parameters.devices import CPU_FALLBACK, read_device_parameters
from inferbus_workers.repository.folders import ModelSource

log = logging.getLogger(__name__)

CONTEXT_BYTES = 300 * 2**20  # the low end of what CUDA takes for a process; a guess must not refuse what would fit
OTHER_LOADS_S = 120  # bounded, since a model may load another as it starts
MAX_EVICTIONS = 32


class DevicePlacement:
    def __init__(self, source: ModelSource, devices: Devices, cores: int) -> None:
        self.parameters = read_device_parameters(source.config)
        self.config, self._unlisted = settle_groups(source.config, source.written_groups, devices)
        self.planner = Planner(source, self.config, devices, cores)
        self._source = source
        self._devices = devices
        self._cores = cores
        self._claims: dict[GpuDevice, Claim] = {}
        self._added: dict[ProcessPlan, Claim] = {}
        self._evictions = 0

    @property
    def may_add_cpu(self) -> bool:
        return self.parameters.cpu_fallback and self.planner.most_instances > len(self.planner.instances)

    async def claim(self) -> list[ProcessPlan]:
        """Set memory aside on every GPU at once, and give the processes to start. Raises `DoesNotFit`."""
        while True:
            plans = self.planner.processes()
            counts = Counter(plan.device for plan in plans if plan.device)
            claims = {device: self._new_claim(count) for device, count in counts.items()}
            for device, claim in claims.items():
                lacking, sums = device.memory.shortage(claim)
                if lacking and device.memory.loading:  # those are counted twice, as promised and as used
                    await _other_loads(device)
                    if not device.memory.loading:
                        break
                if lacking:
                    await self._evict_or_leave(device, lacking if device.memory.could_ever_hold(claim) else 0, sums)
                    break
            else:
                for device, claim in claims.items():
                    device.memory.take(claim)
                self._claims = claims
                return plans

    async def ran_out(self, device: GpuDevice, reason: str) -> None:
        """The estimate was too low. Returns if another attempt may do better, and else raises `DoesNotFit`."""
        wanted = max(CONTEXT_BYTES, device.memory.size_of(self._new_claim(1)))
        await self._evict_or_leave(
            device, wanted, f"it ran out while loading, though {device.memory.describe()}: {reason}"
        )

    def follow(self, processes: Collection[InstanceProcess]) -> None:
        """Note which processes stand for each claim now."""
        for claim in (*self._claims.values(), *self._added.values()):
            claim.pids = []
        for process in processes:
            if device := process.plan.device:
                (self._added.get(process.plan) or self._claims[device]).pids += process.own_pids

    def loaded(self) -> None:
        for device, claim in self._claims.items():
            device.memory.measure(claim)

    def claim_another(self, name: str, running: Collection[ProcessPlan]) -> ProcessPlan | None:
        """One more instance, where there are the fewest and memory allows. It evicts nothing."""
        counts = Counter(instance.device for plan in running for instance in plan.instances)
        instances = sorted(self.planner.instances, key=lambda instance: counts[instance.device])
        for _, group, device in instances:
            plan = self.planner.process_of([Instance(name, group, device)])
            if device is None:
                return plan
            processes = sum(each.device is device for each in self.planner.processes())
            share = device.memory.size_of(self._claims[device]) // processes
            claim = Claim(self.config.name, share, declared=share)
            if not device.memory.shortage(claim, may_use_reload_room=False)[0]:
                device.memory.take(claim)
                self._added[plan] = claim
                return plan
        if self.parameters.cpu_fallback and not counts[None]:
            return self.planner.process_of([Instance(name, cpu_group_like(instances[0].group), None)])
        return None

    def added(self, plan: ProcessPlan) -> None:
        if (claim := self._added.get(plan)) and plan.device:
            plan.device.memory.measure(claim, remember=False)

    def release_added(self, plan: ProcessPlan) -> None:
        if (claim := self._added.pop(plan, None)) and plan.device:
            plan.device.memory.release(claim)

    def release(self) -> None:
        for plan in list(self._added):
            self.release_added(plan)
        while self._claims:
            device, claim = self._claims.popitem()
            device.memory.release(claim)

    def _new_claim(self, processes: int) -> Claim:
        weights = self.planner.weight_bytes()
        context = 0 if self.parameters.process_group else CONTEXT_BYTES
        estimate = 0 if weights is None else processes * (context + weights)
        return Claim(self.config.name, estimate, self.parameters.gpu_memory_bytes)

    async def _evict_or_leave(self, device: GpuDevice, lacking: int, sums: str) -> None:
        """Nothing is evicted for 0 bytes."""
        self._evictions += 1
        if lacking and self._evictions <= MAX_EVICTIONS and await self._devices.make_room(device, lacking):
            return
        problem = f"model {quoted(self.config.name)} does not fit on {device}: {sums}"
        if not (outcome := leave_gpu(self.config, device.index, self._unlisted, self.parameters.cpu_fallback)):
            raise DoesNotFit(f"{problem}. Unload another model, choose another GPU, or set {CPU_FALLBACK}")
        log.warning("%s; %s", problem, outcome)
        self.planner = Planner(self._source, self.config, self._devices, self._cores)


async def _other_loads(device: GpuDevice) -> None:
    await tasks.poll_until(lambda: not device.memory.loading, OTHER_LOADS_S)
