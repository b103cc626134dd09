"""The operations that change the server. Each leaves an audit record."""

from collections.abc import Mapping
from contextlib import nullcontext

from inferbus.registry import orders
from inferbus.registry.base import Registry
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus.system.logs import LogSettings
from inferbus_gateway.access import identity as may
from inferbus_gateway.access.auditor import Auditor
from inferbus_gateway.access.identity import ANYONE, Peer, Role
from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.core.live_settings import LiveSettings, TraceSetting
from inferbus_gateway.core.regions import Regions
from inferbus_gateway.core.registrations import CUDA, SYSTEM, Registration
from inferbus_gateway.core.shared_state import SharedState

MAX_OVERRIDE_FILES = 4096
MAX_PATH_CHARS = 4096

Overrides = tuple[str, dict[str, bytes]]  # a config, and files by their names


def checked_overrides(config: str, files: dict[str, bytes]) -> Overrides:
    if len(config) > orders.MAX_CONFIG_CHARS:
        raise invalid(f"the config override has {len(config)} characters; the limit is {orders.MAX_CONFIG_CHARS}")
    if len(files) > MAX_OVERRIDE_FILES or max(map(len, files), default=0) > MAX_PATH_CHARS:
        raise invalid(f"a load takes up to {MAX_OVERRIDE_FILES} files, with names of up to {MAX_PATH_CHARS} characters")
    return config, files


class Actions:
    def __init__(self, registry: Registry, auditor: Auditor, settings: LiveSettings, shared: SharedState) -> None:
        self._registry = registry
        self._auditor = auditor
        self._settings = settings
        self._shared = shared

    async def load(self, name: str, config: str, files: Mapping[str, bytes], peer: Peer) -> None:
        overridden = ", ".join(["config"] * bool(config) + list(files))
        async with self._auditor.recording(peer, may.LOAD, name, overridden and f"overrides {overridden}"):
            if overridden:
                _require_admin(peer, "loading with an override")
            await orders.load_model(self._registry, name, config, files)

    async def unload(self, name: str, with_dependents: bool, peer: Peer) -> None:
        async with self._auditor.recording(peer, may.UNLOAD, name, "with its dependents" * with_dependents):
            if with_dependents and "*" not in peer.identity.models:
                raise InferError(Code.PERMISSION_DENIED, "unload_dependents needs a key for all models; name each")
            await orders.unload_model(self._registry, name, with_dependents)

    async def log_settings(self, changes: Json, peer: Peer) -> LogSettings:
        async with self._auditor.recording(peer, may.LOGGING, "server", quoted(changes)) if changes else nullcontext():
            return await self._settings.log(changes)

    async def trace_settings(self, name: str, changes: Json, peer: Peer) -> TraceSetting:
        recording = self._auditor.recording(peer, may.TRACE, name or "server", quoted(changes)) if changes else None
        async with recording or nullcontext():
            if name:
                self._registry.catalog.serving(name)
            if "TENSORS" in str(changes.get("trace_level")):
                _require_admin(peer, "tracing tensors")
            return await self._settings.trace(name, changes)

    async def register_region(self, name: str, key: str, offset: int, size: int, peer: Peer) -> None:
        async with self._auditor.recording(peer, may.REGISTER, name, key):
            await self._shared.add_region(_owner(peer), Registration(SYSTEM, name, size, key, offset))

    async def register_cuda_region(self, name: str, handle: bytes, device: int, size: int, peer: Peer) -> None:
        async with self._auditor.recording(peer, may.REGISTER, name, f"GPU {device}"):
            await self._shared.add_region(_owner(peer), Registration(CUDA, name, size, handle=handle, device=device))

    async def unregister_region(self, name: str, kind: str, peer: Peer) -> None:
        async with self._auditor.recording(peer, may.UNREGISTER, name or "all"):
            await self._shared.drop_regions(_owner(peer), name, kind)

    def regions_for(self, peer: Peer) -> Regions:
        return self._shared.regions[_owner(peer)]


def _owner(peer: Peer) -> str:
    """Of the regions that the peer may use."""
    if peer.identity is ANYONE:
        peer.require_trust("shared memory")
    return peer.identity.tenant


def _require_admin(peer: Peer, action: str) -> None:
    if peer.identity is ANYONE:
        peer.require_trust(action)
    peer.identity.require_role(Role.ADMIN, action)
