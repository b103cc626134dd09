"""Which models a Python model may call, as far as its code and parameters spell out their names."""

import ast
import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from inferbus.protos import Message
from inferbus.registry.base import Registry

MAX_SOURCES = 256  # the shallowest. The rest are some library's
MAX_SOURCE_BYTES = 2**20


class Callees:
    def __init__(self, registry: Registry, names: frozenset[str]) -> None:
        self._registry = registry
        self._names = names
        self._found: tuple[object, tuple[str, ...], bytes] = None, (), b""

    @property
    def served(self) -> tuple[str, ...]:
        return self._look_up()[1]

    @property
    def identity(self) -> bytes:
        """Changes when any of them is loaded again, or has another default version."""
        return self._look_up()[2]

    def _look_up(self) -> tuple[object, tuple[str, ...], bytes]:
        if self._found[0] is not (catalog := self._registry.catalog):
            models = {name: model for name, model in catalog.models.items() if name in self._names and model.pulling}
            loads = [
                (model.default, [each.token for each in model.versions.values()], catalog.rollout(name))
                for name, model in models.items()
            ]
            self._found = catalog, tuple(models), ascii(loads).encode()
        return self._found


def names_in(files: Iterable[Path], config: Message) -> frozenset[str]:
    """Every string that could be a model's name, or none if the model makes no calls."""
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
