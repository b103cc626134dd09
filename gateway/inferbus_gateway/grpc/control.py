"""The gRPC methods that change the server. Each gives its response's fields."""

from msgspec.structs import asdict

from inferbus.protocol.protos import Message, service_pb2
from inferbus.protocol.tensors import Buffer
from inferbus.system.errors import invalid, quoted
from inferbus_gateway.access.identity import Peer
from inferbus_gateway.core.actions import MAX_PATH_CHARS, Overrides, checked_overrides
from inferbus_gateway.core.descriptions import Json
from inferbus_gateway.core.service import Service
from inferbus_gateway.core.statistics import Statistics
from inferbus_gateway.grpc.codec import parse_message, plain_parameters

_LOG_VALUE_FIELDS = {bool: "bool_param", int: "uint32_param", str: "string_param"}


def read_load(body: Buffer) -> tuple[str, Overrides]:
    asked = parse_message(service_pb2.RepositoryModelLoadRequest, body)
    files = plain_parameters(asked.parameters)
    config = files.pop("config", "")
    for key, value in [*files.items(), ("config", config)]:
        if not isinstance(value, str if key == "config" else bytes):
            raise invalid(f"parameter {quoted(key)} has the wrong type; config is a string, and a file is bytes")
    if len(asked.model_name) > MAX_PATH_CHARS:
        raise invalid(f"the model's name is {quoted(asked.model_name)}; expected that of a folder in the repository")
    return asked.model_name, checked_overrides(config, files)


class Control:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._actions = service.actions

    def index(self, asked: Message, peer: Peer) -> Json:
        return {"models": self._service.descriptions.repository_index(asked.ready, peer.identity)}

    async def statistics(self, asked: Message, peer: Peer) -> Statistics:
        return await self._service.descriptions.model_statistics(asked.name, asked.version, peer.identity)

    async def unload(self, asked: Message, peer: Peer) -> None:
        with_dependents = bool(plain_parameters(asked.parameters).get("unload_dependents"))
        await self._actions.unload(asked.model_name, with_dependents, peer)

    async def log_settings(self, asked: Message, peer: Peer) -> Json:
        given = {key: value for key, value in asked.settings.items() if value.WhichOneof("parameter_choice")}
        settings = asdict(await self._actions.log_settings(plain_parameters(given), peer))
        return {"settings": {key: {_LOG_VALUE_FIELDS[type(value)]: value} for key, value in settings.items()}}

    async def trace_settings(self, asked: Message, peer: Peer) -> Json:
        changes = {key: list(setting.value) or None for key, setting in asked.settings.items()}
        settings = await self._actions.trace_settings(asked.model_name, changes, peer)
        return {"settings": {key: {"value": v if isinstance(v, list) else [v]} for key, v in settings.items()}}

    def region_status(self, kind: str, asked: Message, peer: Peer) -> Json:
        return {"regions": {each["name"]: each for each in self._actions.regions_for(peer).status(asked.name, kind)}}

    async def register_region(self, asked: Message, peer: Peer) -> None:
        await self._actions.register_region(asked.name, asked.key, asked.offset, asked.byte_size, peer)

    async def register_cuda_region(self, asked: Message, peer: Peer) -> None:
        await self._actions.register_cuda_region(asked.name, asked.raw_handle, asked.device_id, asked.byte_size, peer)

    async def unregister_region(self, kind: str, asked: Message, peer: Peer) -> None:
        await self._actions.unregister_region(asked.name, kind, peer)
