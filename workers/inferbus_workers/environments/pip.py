"""Runs pip on any interpreter, whether or not that has a pip of its own."""

import importlib.util
import json
import sysconfig
from pathlib import Path

from inferbus.system.errors import LoadError
from inferbus_workers.environments import cache
from inferbus_workers.environments.interpreter import Interpreter

_DESTINATIONS = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")
_SETTINGS = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PYTHONUTF8": "1"}


def find_runner() -> Path | None:
    """The server's pip or, since uv makes environments without one, the wheel that comes with Python."""
    spec = importlib.util.find_spec("pip")
    if spec and spec.origin and (runner := Path(spec.origin).with_name("__pip-runner__.py")).exists():
        return runner
    bundled = Path(sysconfig.get_path("stdlib"), "ensurepip", "_bundled")
    folders = (bundled, Path(sysconfig.get_config_var("WHEEL_PKG_DIR") or bundled))
    return next((wheel / "pip" for folder in folders for wheel in folder.glob("pip-*.whl")), None)


async def plan(interpreter: Interpreter, *arguments: str | Path) -> list[str]:
    """What pip would install, as name==version. It changes nothing."""
    printed = await _pip_install(interpreter, "--dry-run", "--quiet", "--report=-", *arguments, cwd=Path("/"))
    report, _ = json.JSONDecoder().raw_decode(printed, printed.index("{\n"))
    return ["{name}=={version}".format_map(item["metadata"]) for item in report["install"]]


async def install(interpreter: Interpreter, entry: Path, *arguments: str | Path, cwd: Path = Path("/")) -> None:
    """Downloads wait inside the cache's `entry`, where a killed pip's leftovers get cleared."""
    (scratch := entry / "tmp").mkdir()
    await _pip_install(interpreter.setting(TMPDIR=str(scratch)), *arguments, cwd=cwd)
    await cache.remove(scratch)


async def _pip_install(interpreter: Interpreter, *arguments: str | Path, cwd: Path) -> str:
    if (runner := find_runner()) is None:
        raise LoadError("packages must be installed, and the server's Python has no pip; install pip beside the server")
    variables = {name: value for name, value in interpreter.variables.items() if name not in _DESTINATIONS}
    quiet = ("--no-input", "--disable-pip-version-check", "--no-color", "--progress-bar=off")
    aimed = Interpreter(interpreter.python, variables | _SETTINGS, interpreter.launcher)
    return await aimed.run("-P", runner, "install", *quiet, *arguments, cwd=cwd)
