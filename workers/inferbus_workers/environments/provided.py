"""An environment that the model's owner made: a conda environment or a venv, as a folder or a tar archive."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from inferbus.system.errors import LoadError
from inferbus_workers.environments import cache, server_packages
from inferbus_workers.environments.interpreter import CommandFailed, Interpreter, Variables

log = logging.getLogger(__name__)

OLDEST_PYTHON = (3, 11)

_OF_THE_SERVER = ("PYTHONHOME", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX")
_SOURCE_HOOKS = 'for hook in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$hook"; done; exec "$@"'
_FACTS = "inferbus-facts "
# Any Python must be able to parse this, if only to say that it is too old.
_PROBE = f"""
import json, sys, sysconfig
present = dict()
if sys.version_info >= {OLDEST_PYTHON}:
    from importlib import metadata, util
    for name in filter(util.find_spec, {tuple(server_packages.THIRD_PARTY)}):
        present[name] = next((found.version for found in metadata.distributions(name=name)), "")
facts = dict(version=sys.version_info[:2], abi=sysconfig.get_config_var("EXT_SUFFIX"), present=present)
print("{_FACTS}" + json.dumps(facts))
"""


async def prepare(path: Path, server: Interpreter) -> Interpreter:
    interpreter = _activate(path if path.is_dir() else await _unpacked(path, server), server.variables)
    facts = await _probe(interpreter)
    interpreter = await server_packages.add_missing(interpreter, facts["abi"], facts["present"])
    interpreter = await server_packages.add_links(interpreter, server_packages.OWN)
    await server_packages.check_imports(interpreter)
    return interpreter


async def _unpacked(archive: Path, server: Interpreter) -> Path:
    entry = cache.entry("archive", await cache.digest_of(archive))
    folder = entry / "files"

    async def unpack() -> None:
        log.info("unpacking %s into %s", archive, entry)
        folder.mkdir()
        try:
            await server.run("-P", "-m", f"{__package__}.unpack", archive, folder, cwd=Path.cwd())
            interpreter = _activate(_root(folder), server.variables)
            await _probe(interpreter)
            if (fix_paths := _root(folder) / "bin" / "conda-unpack").exists():
                await interpreter.run(fix_paths)
        except CommandFailed as error:
            raise LoadError(f"unpacking {error}") from None

    await cache.build_once(entry, unpack)
    return _root(folder)


def _root(folder: Path) -> Path:
    """conda-pack puts bin at the top, and `tar cf env.tar env` puts it one folder down."""
    inside = list(folder.iterdir())
    return inside[0] if len(inside) == 1 and (inside[0] / "bin").is_dir() else folder


def _activate(root: Path, variables: Variables) -> Interpreter:
    python = next(filter(os.path.lexists, (root / "bin" / "python", root / "bin" / "python3")), None)
    if python is None:
        raise LoadError("it has no bin/python; name a conda environment or a venv that has Python installed")
    if not python.exists():
        raise LoadError(
            f"its bin/{python.name} links to {os.path.realpath(python)}, which this host lacks; "
            "install that Python, or use conda-pack, which carries its own"
        )
    is_venv = (root / "pyvenv.cfg").exists()
    own = {name: value for name, value in variables.items() if name not in _OF_THE_SERVER}
    own["VIRTUAL_ENV" if is_venv else "CONDA_PREFIX"] = str(root)
    if shared_code := list(filter(_is_shared_code, variables.get("PYTHONPATH", "").split(os.pathsep))):
        own["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, shared_code))
    has_hooks = not is_venv and any(root.glob("etc/conda/activate.d/*.sh"))
    return (
        Interpreter(str(python), own, ("bash", "-c", _SOURCE_HOOKS, "bash") if has_hooks else ())
        .setting(PYTHONNOUSERSITE="1", PYTHONDONTWRITEBYTECODE="1", PATH=own.get("PATH", os.defpath))
        .searching_first("PATH", root / "bin")
        .searching_first("LD_LIBRARY_PATH", root / "lib")
    )


def _is_shared_code(folder: str) -> bool:
    """Models share helpers through PYTHONPATH, but packages installed there were built for the server."""
    holds_ours = any(Path(folder, name).is_dir() for name in server_packages.OWN)
    return bool(folder) and not holds_ours and not any(Path(folder).glob("*.dist-info"))


async def _probe(interpreter: Interpreter) -> dict[str, Any]:
    fix = "make the environment again, for this host's system and processor"
    try:
        printed = await interpreter.run("-c", _PROBE)
    except CommandFailed as error:
        raise LoadError(f"its Python does not run; {fix}. It {error}") from None
    if _FACTS not in printed:
        raise LoadError(f"{interpreter.python} is not a Python; {fix}")
    facts: dict[str, Any] = json.loads(printed.partition(_FACTS)[2].splitlines()[0])
    if tuple(facts["version"]) < OLDEST_PYTHON:
        found, oldest = (".".join(map(str, version)) for version in (facts["version"], OLDEST_PYTHON))
        raise LoadError(f"it has Python {found}; make the environment again with Python {oldest} or later")
    return facts
