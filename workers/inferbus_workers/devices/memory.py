"""The budget of one GPU's memory. What is free is always read from the GPU, since other programs use it too."""

from collections import Counter
from dataclasses import dataclass, field

from inferbus.system.errors import LoadError
from inferbus.system.sizes import shown_size
from inferbus_workers.devices.nvml import Gpu, Memory
from inferbus_workers.parameters.devices import GPU_MEMORY


class DoesNotFit(LoadError):
    """A GPU has too little memory left for a model."""


@dataclass(eq=False)
class Claim:
    """One model version's, or that of an instance that was added to one."""

    model: str
    estimate: int  # from its files alone
    declared: int = 0
    loading: bool = True
    measured: int | None = None  # once it had loaded
    pids: list[int] = field(default_factory=list)  # of the processes that are its alone
    used_before: int | None = None  # by the whole GPU; None if anything else has come or gone since


class GpuMemory:
    def __init__(self, gpu: Gpu, keeps_reload_room: bool, usable_share: float = 1) -> None:
        self._gpu = gpu
        self._keeps_reload_room = keeps_reload_room
        self._usable_share = usable_share
        self._claims: list[Claim] = []
        self._last_measured: dict[str, tuple[int, int]] = {}  # by model: its estimate then, and what it took

    @property
    def loading(self) -> bool:
        return any(claim.loading for claim in self._claims)

    def by_model(self) -> Counter[str]:
        """The bytes of each model that is here, leaving out any that is known to take none."""
        sizes = Counter[str]()
        for claim in self._claims:
            if claim.measured != 0 or claim.declared:
                sizes[claim.model] += self.size_of(claim)
        return sizes

    def size_of(self, claim: Claim) -> int:
        if claim.measured is not None:
            return max(claim.declared, claim.measured)
        estimate, measured = self._last_measured.get(claim.model, (None, 0))
        return claim.declared or (measured if estimate == claim.estimate else claim.estimate)

    def shortage(self, claim: Claim, may_use_reload_room: bool = True) -> tuple[int, str]:
        """How many bytes are lacking, and the sum in words. A GPU that hides its memory lacks none."""
        if not (size := self.size_of(claim)) or (memory := self._gpu.memory()) is None:
            return 0, ""
        usable = int(memory.total * self._usable_share)
        reloads = may_use_reload_room and any(other.model == claim.model for other in self._claims)
        promised, room = self._promised(), 0 if reloads else self._reload_room(size, usable)
        if (lacking := size + promised + room + memory.used - usable) <= 0:
            return 0, ""
        source = f"by {GPU_MEMORY}" if claim.declared else "by its files" if size == claim.estimate else "as measured"
        words = [f"it needs {shown_size(size)} ({source}), and {_free(memory)}"]
        for amount, purpose in (
            (promised, "promised to other models"),
            (room, "kept for a reload (see --gpu-reload-room)"),
            (memory.total - usable, "beyond --model-load-gpu-limit"),
        ):
            words += [f"{shown_size(amount)} is {purpose}"] if amount else []
        return lacking, "; ".join([*words, f"that is {shown_size(lacking)} too little"])

    def could_ever_hold(self, claim: Claim) -> bool:
        memory = self._gpu.memory()
        return memory is None or self.size_of(claim) <= memory.total * self._usable_share

    def describe(self) -> str:
        memory = self._gpu.memory()
        return _free(memory) if memory else "NVML does not show its memory"

    def take(self, claim: Claim) -> None:
        memory = None if self.loading else self._gpu.memory()
        self._disturb()
        claim.used_before = memory.used if memory else None
        self._claims.append(claim)

    def measure(self, claim: Claim, remember: bool = True) -> None:
        """Call this once its processes have loaded and warmed up."""
        by_process, memory, claim.loading = self._gpu.bytes_by_process(), self._gpu.memory(), False
        if any(pid in by_process for pid in claim.pids):
            claim.measured = sum(by_process.get(pid, 0) for pid in claim.pids)
        elif memory is not None and claim.used_before is not None:
            claim.measured = max(0, memory.used - claim.used_before)
        if claim.measured is not None and remember:
            self._last_measured[claim.model] = claim.estimate, claim.measured

    def release(self, claim: Claim) -> None:
        if claim in self._claims:
            self._claims.remove(claim)
            self._disturb()

    def _disturb(self) -> None:
        for claim in self._claims:
            claim.used_before = None

    def _promised(self) -> int:
        """To loads under way, and to models that have yet to take all that they declared."""
        by_process, promised = self._gpu.bytes_by_process(), 0
        for claim in self._claims:
            if claim.loading:
                promised += self.size_of(claim)
            elif claim.declared:
                taken = sum(by_process.get(pid, 0) for pid in claim.pids) or claim.measured
                promised += 0 if taken is None else max(0, claim.declared - taken)
        return promised

    def _reload_room(self, newcomer: int, usable: int) -> int:
        """For a second copy of the largest model, leaving out any that could not have one on the empty GPU either."""
        sizes = [newcomer, *map(self.size_of, self._claims)] if self._keeps_reload_room else []
        return max((size for size in sizes if 2 * size <= usable), default=0)


def _free(memory: Memory) -> str:
    return f"{shown_size(memory.total - memory.used)} of {shown_size(memory.total)} is free"
