"""The models that a model may run: an ensemble's steps, or those that a Python model's code or parameters name."""

import ast
import contextlib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from inferbus.protocol.protos import Message
from inferbus.registry.base import Registry
from inferbus.registry.catalog import Catalog

MAX_SOURCES = 256  # the shallowest. The rest are some library's
MAX_SOURCE_BYTES = 2**20


class Callees:
    """Any worker may answer a call to them, so this goes by the whole fleet."""

    def __init__(self, registry: Registry, names: frozenset[str]) -> None:
        self._registry = registry
        self._names = names
        self._identity: tuple[Catalog | None, bytes] = None, b""

    @property
    def served(self) -> tuple[str, ...]:
        models = self._registry.catalog.models
        return tuple(name for name in models if name in self._names and models[name].pulling)

    @property
    def identity(self) -> bytes:
        if self._identity[0] is not (catalog := self._registry.catalog):
            self._identity = catalog, identity_of(self.served, catalog)
        return self._identity[1]


def identity_of(names: Iterable[str], catalog: Catalog) -> bytes:
    """Changes with what any worker would answer for these models, or for those that they run in turn."""
    reached, facts = list(names), set[str]()
    for name in reached:
        facts.add(ascii((name, (rollout := catalog.rollout(name)) and rollout.revision)))
        for model in (worker.models[name] for worker in catalog.workers if name in worker.models):
            for number, version in model.versions.items() if model.pulling else ():
                facts.add(ascii((name, model.default, number, version.fingerprint or version.token)))
                reached += [callee for callee in version.callees if callee not in reached]
    return hashlib.sha256(ascii(sorted(facts)).encode()).digest()


def names_in(files: Iterable[Path], config: Message) -> frozenset[str]:
    """Every string that could be a model's name, or none if the model makes no calls."""
    if steps := config.ensemble_scheduling.step:
        return frozenset(step.model_name for step in steps)
    sources = []
    for path in sorted((path for path in files if path.suffix == ".py"), key=lambda path: len(path.parts))[
        :MAX_SOURCES
    ]:
        with contextlib.suppress(OSError):
            if path.stat().st_size <= MAX_SOURCE_BYTES:
                sources.append(path.read_bytes())
    if not any(b"InferenceRequest" in source for source in sources):
        return frozenset()
    values = [value.string_value for value in config.parameters.values()]
    names = {*values, *(word for value in values for word in re.findall(r"[\w.-]+", value))}
    for source in sources:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            constants = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
            names.update(value for value in constants if isinstance(value, str))
    return frozenset(names - {config.name})
