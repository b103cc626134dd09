"""What an instance process imports, made importable on another interpreter without writing to its environment."""

import asyncio
import importlib.util
import logging
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from inferbus.system.errors import LoadError
from inferbus_workers.environments import cache, pip
from inferbus_workers.environments.interpreter import CommandFailed, Interpreter

log = logging.getLogger(__name__)

OWN = ("inferbus", "inferbus_workers", "triton_python_backend_utils")
THIRD_PARTY = {"numpy": "numpy>=1.26", "msgspec": "msgspec>=0.19", "ml_dtypes": "ml-dtypes>=0.5"}


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin
    return Path(spec.origin).parent


async def add_links(interpreter: Interpreter, names: Iterable[str]) -> Interpreter:
    """Show these packages of the server's, and none of their neighbours."""
    folders = list(map(package_folder, names))
    targets = folders + [path for each in folders for path in sorted(each.parent.glob(f"{each.name}-*.dist-info"))]
    links = cache.entry("links", targets)

    def link() -> None:
        for target in targets:
            (links / target.name).symlink_to(target)

    await cache.build_once(links, lambda: asyncio.to_thread(link))
    return interpreter.searching_first("PYTHONPATH", links)


async def add_missing(interpreter: Interpreter, abi: str, present: dict[str, str]) -> Interpreter:
    """`present` has the version, or "" if it is unknown, of each third-party package that the environment has."""
    if not (missing := [name for name in THIRD_PARTY if name not in present]):
        return interpreter
    if abi == sysconfig.get_config_var("EXT_SUFFIX"):
        return await add_links(interpreter, missing)
    wanted = [THIRD_PARTY[name] for name in missing]
    kept = [f"numpy=={present['numpy']}"] if present.get("numpy") else []  # ml_dtypes has to suit it
    side = cache.entry("supplies", abi, wanted, kept)

    async def install() -> None:
        log.info("installing %s for %s into %s", ", ".join(missing), interpreter.python, side)
        try:
            chosen = await pip.plan(interpreter, "--only-binary=:all:", *wanted, *kept)
            await pip.install(interpreter, side, "--only-binary=:all:", "--no-deps", "--target", side / "lib", *chosen)
        except CommandFailed as error:
            raise LoadError(
                f"it lacks {', '.join(missing)}; add them to it, or let pip fetch them. pip {error}"
            ) from None

    await cache.build_once(side, install)
    return interpreter.searching_first("PYTHONPATH", side / "lib")


async def check_imports(interpreter: Interpreter) -> None:
    try:
        await interpreter.run("-P", "-c", "import inferbus_workers.instance.main, inferbus_workers.backends.python")
    except CommandFailed as error:
        needs = ", ".join(THIRD_PARTY.values())
        raise LoadError(f"the environment cannot run a model; give it a working {needs}. Python {error}") from None
