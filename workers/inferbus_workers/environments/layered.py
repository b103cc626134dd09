"""A venv for a requirements.txt, laid over the server's own packages. Where those suffice, there is none."""

import asyncio
import importlib.metadata
import json
import logging
import re
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

from inferbus.system.errors import LoadError
from inferbus_workers.environments import cache, pip, server_packages
from inferbus_workers.environments.interpreter import CommandFailed, Interpreter
from inferbus_workers.environments.requirements import Requirements, read_requirements

log = logging.getLogger(__name__)

_met: set[Path] = set()  # the entries that proved needless, so that only a model's first instance asks pip


async def prepare(path: Path, server: Interpreter) -> Interpreter:
    wanted = await asyncio.to_thread(read_requirements, path)
    contents = [(file.name, await cache.digest_of(file)) for file in wanted.files]
    # The venv holds only what the server lacked, so it is stale once the server's packages change.
    underneath = await asyncio.to_thread(_server_packages)
    venv = cache.entry("venv", wanted.lines, contents, wanted.projects, sys.prefix, sys.version, underneath)
    if not cache.is_built(venv):
        if venv in _met or await _is_met(wanted, server):
            _met.add(venv)
            return server
        if pip.find_runner() is None:
            raise LoadError(f"{path} needs pip, which the server's Python lacks; install pip, or remove the file")
    layered = Interpreter(str(venv / "bin" / "python"), server.variables).setting(VIRTUAL_ENV=str(venv))
    layered = layered.searching_first("PATH", venv / "bin")
    # Ours go first, because requirements often list a stand-in for triton_python_backend_utils.
    ready = await server_packages.add_links(layered, server_packages.OWN)

    async def build() -> None:
        log.info("building an environment for %s in %s", path, venv)
        try:
            await server.run("-P", "-m", "venv", "--without-pip", venv)
            _show_server_packages(venv)
            await pip.install(layered, venv, "--requirement", path, cwd=path.parent)
        except CommandFailed as error:
            raise LoadError(f"cannot be installed; {_fix_for(error)}. The build {error}") from None
        await server_packages.check_imports(ready)

    await cache.build_once(venv, build)
    return ready


def _fix_for(error: CommandFailed) -> str:
    if "UnicodeDecodeError" in str(error) and "req_file.py" in str(error):  # pip's reader, not a package's build
        return "save it, and the files that it includes, as UTF-8"
    return "correct it, or remove it if the model does not need it"


async def _is_met(wanted: Requirements, server: Interpreter) -> bool:
    """This needs neither the network nor the cache."""
    # pip would fetch a URL again just to learn its version.
    origins = await asyncio.to_thread(set, _installed_origins()) if wanted.located else set()
    if any(re.sub("#.*", "", url) not in origins for url in wanted.located):
        return False
    if not wanted.named:
        return True
    if pip.find_runner() is None:
        return not wanted.constraints and all(map(_is_installed, wanted.named))
    constraints = [f"--constraint={path}" for path in wanted.constraints]
    try:
        return not await pip.plan(server, "--no-index", "--only-binary=:all:", *constraints, *wanted.named)
    except LoadError:
        return False


def _is_installed(line: str) -> bool:
    """For a server without pip, which would also look at what the package itself requires."""
    try:
        wanted = Requirement(line)
        if wanted.marker and not wanted.marker.evaluate():
            return True
        return wanted.specifier.contains(importlib.metadata.version(wanted.name), prereleases=True)
    except (ValueError, importlib.metadata.PackageNotFoundError):
        return False


def _installed_origins() -> Iterator[str]:
    for distribution in importlib.metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if vcs := origin.get("vcs_info"):
            url, revision = f"{vcs['vcs']}+{origin['url']}", vcs.get("requested_revision")
            yield from (f"{url}@{vcs['commit_id']}", f"{url}@{revision}" if revision else url)
        elif origin:
            yield origin["url"]


def _site_folders() -> list[str]:
    known = {*site.getsitepackages(), site.getusersitepackages()}
    return [folder for folder in sys.path if folder in known]


def _server_packages() -> list[Path]:
    return [path for folder in _site_folders() for path in sorted(Path(folder).glob("*-info"))]


def _show_server_packages(venv: Path) -> None:
    """--system-site-packages would skip the server's own venv. addsitedir follows editable installs too."""
    packages = sysconfig.get_path("purelib", "venv", {"base": str(venv)})
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in _site_folders()]
    Path(packages, "zz-inferbus-server.pth").write_text("".join(lines))  # named to come after the venv's own
