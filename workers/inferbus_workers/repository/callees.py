"""What the fleet would answer for the models that a model runs, which its response cache must follow."""

import hashlib
from collections.abc import Iterable

from inferbus.protocol.messages import Pin, Pins
from inferbus.protocol.pins import model_in
from inferbus.registry.base import Registry
from inferbus.registry.catalog import Catalog


class Callees:
    """An ensemble's steps. Any worker may answer a call to them, so this goes by the whole fleet."""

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


def are_serving(called: Pins, catalog: Catalog) -> bool:
    """Whether these calls would get the same versions and files again, from every worker."""
    for key, pin in called.items():
        name, asked = model_in(key)
        found = set[Pin]()
        for model in (worker.models[name] for worker in catalog.workers if name in worker.models):
            version = model.versions.get(number := model.default if asked is None else asked)
            if model.pulling and version and (version.fingerprint or not version.asleep):  # or it has yet to load
                found.add(Pin(number, version.fingerprint))
        if found != {pin}:
            return False
    return True
