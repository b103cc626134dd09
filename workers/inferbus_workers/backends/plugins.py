"""Backends from other distributions. Only `create` runs their code, so the worker loads no runtime of theirs."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import Backend, ModelSpec
from inferbus_workers.backends.tracebacks import log_exception

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint, EntryPoints

GROUP = "inferbus.backends"
MANIFEST_FILE = "inferbus-backends.toml"

_METHODS = ("complete_config", "start", "execute", "stop")


class Manifest(msgspec.Struct, forbid_unknown_fields=True):
    """What the worker must know before it starts a plug-in."""

    file: str = ""  # none means the whole version folder
    threaded: bool = False


def names() -> list[str]:
    return sorted(_entry_points().names)


def read_manifest(name: str) -> Manifest:
    """Raises `KeyError` if no plug-in has this name."""
    import tomllib

    entry = _entry_point(name)
    # Finding a top-level package does not import it; finding a module inside it would.
    top_level = entry.value.partition(":")[0].partition(".")[0].strip()
    if (package := importlib.util.find_spec(top_level) if top_level else None) is None:
        raise _broken(entry, f"there is no module {quoted(top_level)}")
    for folder in package.submodule_search_locations or ():
        if (path := Path(folder, MANIFEST_FILE)).exists():
            try:
                return msgspec.convert(tomllib.loads(path.read_text("utf-8")), dict[str, Manifest])[name]
            except KeyError:
                raise _broken(entry, f"{path} has no table [{name}]") from None
            except (OSError, ValueError, msgspec.ValidationError) as error:
                raise _broken(entry, f"{path}: {error}") from None
    return Manifest()


def create(name: str, spec: ModelSpec) -> Backend:
    entry = _entry_point(name)
    try:
        factory = entry.load()
    except Exception as error:
        log_exception(error)
        raise _broken(entry, f"importing it raised {type(error).__name__}: {error}") from None
    if not callable(factory):
        raise _broken(entry, "that is not a class; expected module:Class")
    backend: Backend = factory(spec)
    if missing := [method for method in _METHODS if not callable(getattr(backend, method, None))]:
        raise _broken(entry, f"it lacks the methods {missing}")
    return backend


def _entry_points() -> "EntryPoints":
    from importlib.metadata import entry_points  # it takes 2 MB, which a built-in backend's process does without

    return entry_points(group=GROUP)


def _entry_point(name: str) -> "EntryPoint":
    found = list(_entry_points().select(name=name))
    if not found:
        raise KeyError(name)
    if len(found) > 1:
        owners = " and ".join(sorted(map(_owner, found)))
        raise LoadError(f"backend {quoted(name)} is provided by {owners}; uninstall all but one")
    return found[0]


def _broken(entry: "EntryPoint", cause: str) -> LoadError:
    return LoadError(
        f"the plug-in for backend {quoted(entry.name)} ({entry.value}) is broken: {cause}. "
        f"Repair or reinstall {_owner(entry)}"
    )


def _owner(entry: "EntryPoint") -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value
