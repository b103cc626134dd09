"""Triton's shared memory. Tensors are copied in and out, so no worker ever touches a client's memory."""

import asyncio
import os
import stat
from collections.abc import Mapping
from io import FileIO
from typing import Any, NamedTuple, NotRequired, TypedDict

from inferbus.protocol.segments import Shared
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus.transfer.pool import SHARE_FROM_BYTES, Pool
from inferbus_gateway.core.context import STEP_BYTES
from inferbus_gateway.core.cuda_regions import CudaMemory
from inferbus_gateway.core.registrations import CUDA, Registration

REGION = "shared_memory_region"
MAX_REGIONS = 16384
QUICK_REGION_BYTES = 16 * 2**20  # of one request, copied in a single turn of the event loop

_FOLDER = "/dev/shm"


class RegionSlice(NamedTuple):
    region: str
    offset: int
    size: int


class Region(TypedDict):
    """System memory has `key` and `offset`, and CUDA memory `device_id`."""

    name: str
    key: NotRequired[str]
    offset: NotRequired[int]
    device_id: NotRequired[int]
    byte_size: int


class _SystemMemory:
    def __init__(self, region: str, file: FileIO) -> None:
        self._region = quoted(region)
        self._file = file  # not a mapping: a client that shrank its memory would end this process with SIGBUS

    def read_into(self, view: memoryview, start: int) -> None:
        done = 0
        while done < len(view):
            if not (count := os.preadv(self._file.fileno(), [view[done:]], start + done)):
                raise invalid(f"the memory of region {self._region} has shrunk; register it again")
            done += count

    def write(self, view: memoryview, start: int) -> None:
        done = 0
        try:
            while done < len(view):
                done += os.pwrite(self._file.fileno(), view[done:], start + done)
        except OSError as error:
            problem = f"cannot write an output to region {self._region}"
            raise InferError(Code.INTERNAL, f"{problem}: {error.strerror}; check the size of {_FOLDER}") from None

    def release(self) -> None:
        """The file closes with its last `Place`, so a request outlives the unregistering of its region."""


class _Region(NamedTuple):
    kind: str
    offset: int
    size: int
    memory: _SystemMemory | CudaMemory
    described: Region


class MemorySlice(NamedTuple):
    memory: _SystemMemory | CudaMemory
    start: int
    part: RegionSlice

    def read(self, pool: Pool, tenant: str) -> memoryview | Shared:
        data, view = self._allocate(pool, tenant)
        self.memory.read_into(view, self.start)
        return data

    async def read_in_steps(self, pool: Pool, tenant: str) -> memoryview | Shared:
        data, view = self._allocate(pool, tenant)
        for at in range(0, len(view), STEP_BYTES):
            self.memory.read_into(view[at : at + STEP_BYTES], self.start + at)
            await asyncio.sleep(0)
        return data

    def write(self, tensor: Tensor) -> None:
        self.memory.write(self._fitting(tensor), self.start)

    async def write_in_steps(self, tensor: Tensor) -> None:
        view = self._fitting(tensor)
        for at in range(0, len(view), STEP_BYTES):
            self.memory.write(view[at : at + STEP_BYTES], self.start + at)
            await asyncio.sleep(0)

    def _allocate(self, pool: Pool, tenant: str) -> tuple[memoryview | Shared, memoryview]:
        size = self.part.size
        data = pool.allocate(size, tenant) if size >= SHARE_FROM_BYTES else memoryview(bytearray(size))
        return data, data.view() if isinstance(data, Shared) else data

    def _fitting(self, tensor: Tensor) -> memoryview:
        view = memoryview(tensor.view())
        if len(view) > self.part.size:
            raise invalid(
                f"output {quoted(tensor.name)} has {len(view)} bytes; its shared_memory_byte_size in region "
                f"{quoted(self.part.region)} allows {self.part.size}"
            )
        return view


class Regions:
    """Of both kinds, SYSTEM and CUDA, which share their names as in Triton."""

    def __init__(self) -> None:
        self._regions: dict[str, _Region] = {}

    def open(self, asked: Registration) -> FileIO | None:
        """Check a registration, and give its file if it is of system memory."""
        self._require_room(asked.name)
        if asked.kind == CUDA:
            return None
        file, end = _open(asked.name, asked.key), asked.offset + asked.size
        if end > (found := os.fstat(file.fileno()).st_size):
            raise invalid(f"region {quoted(asked.name)} would end at byte {end}; {quoted(asked.key)} has only {found}")
        return file

    async def register(self, asked: Registration, file: FileIO | None) -> None:
        name = asked.name
        memory: _SystemMemory | CudaMemory
        described: Region
        if asked.kind == CUDA:
            memory = await asyncio.to_thread(CudaMemory, name, asked.handle, asked.device, asked.size)
            described = {"name": name, "device_id": asked.device, "byte_size": asked.size}
        elif file is None:  # the kernel could not pass it on
            raise InferError(Code.UNAVAILABLE, f"too many files are open for region {quoted(name)}; raise `ulimit -n`")
        else:
            memory = _SystemMemory(name, file)
            described = {"name": name, "key": asked.key, "offset": asked.offset, "byte_size": asked.size}
        self._require_room(name)  # again, since `open` may be a while ago
        self._regions[name] = _Region(asked.kind, asked.offset, asked.size, memory, described)

    def unregister(self, name: str, kind: str) -> None:
        """No name means all."""
        for each in [name] if name else list(self._regions):
            if each in self._regions and self._regions[each].kind == kind:
                self._regions.pop(each).memory.release()

    def status(self, name: str, kind: str) -> list[Region]:
        if name and self._find(name).kind != kind:
            raise InferError(Code.NOT_FOUND, f"region {quoted(name)} is {self._find(name).kind} memory, not {kind}")
        chosen = [self._find(name)] if name else self._regions.values()
        return [region.described for region in chosen if region.kind == kind]

    def locate(self, tensor: str, part: RegionSlice) -> MemorySlice:
        region = self._find(part.region)
        if part.offset + part.size > region.size:
            raise invalid(
                f"tensor {quoted(tensor)} ends at byte {part.offset + part.size} of region {quoted(part.region)}, "
                f"which has {region.size}"
            )
        return MemorySlice(region.memory, region.offset + part.offset, part)

    def _require_room(self, name: str) -> None:
        if name in self._regions:
            raise InferError(Code.ALREADY_EXISTS, f"region {quoted(name)} is already registered; unregister it first")
        if not name or len(self._regions) >= MAX_REGIONS:
            raise invalid(f"a region needs a name, and a gateway holds at most {MAX_REGIONS}")

    def _find(self, name: str) -> _Region:
        if name not in self._regions:
            raise InferError(Code.NOT_FOUND, f"no region {quoted(name)} is registered with this gateway; register it")
        return self._regions[name]


def read_part(tensor: str, parameters: Mapping[str, Any]) -> RegionSlice:
    part = RegionSlice(
        parameters[REGION], parameters.get("shared_memory_offset", 0), parameters.get("shared_memory_byte_size", -1)
    )
    if type(part.region) is not str or any(type(number) is not int or number < 0 for number in part[1:]):
        raise invalid(
            f"tensor {quoted(tensor)} has parameters {quoted(dict(parameters))}; expected a {REGION}, a "
            "shared_memory_byte_size and perhaps a shared_memory_offset, of 0 or more"
        )
    return part


def _open(name: str, key: str) -> FileIO:
    base = key.lstrip("/")
    if "/" in base or "\0" in base:
        raise invalid(f"region {quoted(name)} has the key {quoted(key)}; expected a name such as /input")
    try:
        file = FileIO(os.open(f"{_FOLDER}/{base}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+")
    except OSError as error:
        problem = f"cannot open shared memory {quoted(key)} for region {quoted(name)}: {error.strerror}"
        raise invalid(f"{problem}; client and gateway must share {_FOLDER}") from None
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        raise invalid(f"the key {quoted(key)} of region {quoted(name)} is not shared memory")
    return file
