"""What the server says of itself and its models, as the dicts that HTTP sends as JSON."""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict

from inferbus import __version__
from inferbus.protocol.datatypes import from_config_type
from inferbus.protocol.messages import Request
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelRecord, State, VersionRecord
from inferbus.system.errors import Code, InferError, invalid, quoted
from inferbus_gateway.access.identity import ANYONE, Identity
from inferbus_gateway.core import statistics
from inferbus_gateway.core.cuda_regions import has_cupy

EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "generate",
    "logging",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
    "system_shared_memory",
    "trace",
]

Json = dict[str, Any]


class ServerMetadata(TypedDict):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(TypedDict):
    """A size of -1 may be any."""

    name: str
    datatype: str
    shape: list[int]


class ModelMetadata(TypedDict):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class IndexEntry(TypedDict):
    name: str
    version: NotRequired[str]
    state: NotRequired[State]
    reason: NotRequired[str]


class Descriptions:
    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    def server_metadata(self) -> ServerMetadata:
        extensions = [*EXTENSIONS, "cuda_shared_memory"] if has_cupy() else EXTENSIONS
        return {"name": "inferbus", "version": __version__, "extensions": extensions}

    def model_metadata(self, name: str, version: str) -> ModelMetadata:
        number, found = self.find_version(name, parse_version(version))
        config = found.config
        batch = [-1] if config["max_batch_size"] else []
        inputs, outputs = (
            [
                TensorMetadata(name=t["name"], datatype=from_config_type(t["data_type"]), shape=batch + t["dims"])
                for t in side
            ]
            for side in (config["input"], config["output"])
        )
        versions = [number] if version else loaded_versions(self.registry.catalog.serving(name))
        return {
            "name": name,
            "versions": list(map(str, versions)),
            "platform": config["platform"] or config["backend"],
            "inputs": inputs,
            "outputs": outputs,
        }

    def model_config(self, name: str, version: str) -> Json:
        return self.find_version(name, parse_version(version))[1].config

    def repository_index(self, only_ready: bool, identity: Identity = ANYONE) -> list[IndexEntry]:
        catalog = self.registry.catalog
        rows: list[IndexEntry] = []
        for name, model in catalog.models.items():
            for number, version in model.versions.items():
                rows.append(_with_state({"name": name, "version": str(number)}, version.state, version.reason))
            if not model.versions:
                entry = IndexEntry(name=name)
                rows.append(_with_state(entry, State.UNAVAILABLE, model.reason) if model.reason else entry)
        rows += [_with_state({"name": name}, State.UNAVAILABLE, reason) for name, reason in catalog.orphans.items()]
        return [
            row for row in rows if identity.sees(row["name"]) and (row.get("state") == State.READY or not only_ready)
        ]

    async def model_statistics(self, name: str, version: str, identity: Identity) -> statistics.Statistics:
        if not name:
            chosen = [key for key in self.served_versions() if identity.sees(key[0])]
        elif version:
            chosen = [(name, self.find_version(name, parse_version(version))[0])]
        else:
            chosen = [(name, number) for number in loaded_versions(self.registry.catalog.serving(name))]
        counts = statistics.by_version(await self.registry.counts())
        return {"model_stats": [statistics.describe(*key, counts[key]) for key in chosen]}

    def served_versions(self) -> list[tuple[str, int]]:
        models = self.registry.catalog.models
        return [(name, number) for name, model in models.items() for number in loaded_versions(model)]

    def config_for(self, request: Request) -> Json:
        return self.find_version(request.model, request.version)[1].config

    def find_version(self, name: str, number: int | None) -> tuple[int, VersionRecord]:
        model = self.registry.catalog.serving(name)
        loaded = loaded_versions(model)
        if number is None:
            number = model.default if model.default in loaded else max(loaded)
        elif number not in loaded:
            raise InferError(Code.NOT_FOUND, f"model {quoted(name)} has no version {number} loaded; it serves {loaded}")
        return number, model.versions[number]


def parse_version(text: str) -> int | None:
    if text in ("", "-1"):
        return None
    if text.isascii() and text.isdigit() and len(text) <= 18:
        return int(text)
    raise invalid(f"the model version is {quoted(text)}; expected a whole number")


def is_decoupled(config: Mapping[str, Any]) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def loaded_versions(model: ModelRecord) -> list[int]:
    return [number for number, version in model.versions.items() if version.config]


def _with_state(entry: IndexEntry, state: State, reason: str) -> IndexEntry:
    return {**entry, "state": state, "reason": reason} if reason else {**entry, "state": state}
