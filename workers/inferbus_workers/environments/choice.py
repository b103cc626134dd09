"""Decides which interpreter runs a model."""

import logging
import sys
from pathlib import Path

from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.files import find_file
from inferbus_workers.environments import layered, provided
from inferbus_workers.environments.interpreter import Interpreter, Variables

log = logging.getLogger(__name__)


async def interpreter_for(spec: ModelSpec, variables: Variables) -> Interpreter:
    """Unpack or build whatever the model needs first. Raises `LoadError`."""
    server, folder = Interpreter(sys.executable, variables), Path(spec.folder)
    named = spec.parameter("EXECUTION_ENV_PATH")
    if spec.config["backend"] != "python":
        if named:
            log.warning("model %s: EXECUTION_ENV_PATH has no effect, except on a Python model", quoted(spec.name))
        return server
    listed = find_file(folder / str(spec.version), "requirements.txt") or find_file(folder, "requirements.txt")
    try:
        if named:
            return await provided.prepare(_locate(named, folder), server)
        return await layered.prepare(listed, server) if listed else server
    except (LoadError, OSError) as error:
        fix = "; check that path's permissions and its disk's free space" if isinstance(error, OSError) else ""
        blamed = f"EXECUTION_ENV_PATH {named}" if named else listed
        raise LoadError(f"{blamed}: {str(error).removeprefix(f'{blamed}: ')}{fix}") from None


def _locate(named: str, model_folder: Path) -> Path:
    path = Path(named.replace("$$TRITON_MODEL_DIRECTORY", str(model_folder)))
    # Triton reads a relative path from the working directory, so that comes first.
    for candidate in (path.absolute(), model_folder / path):
        if candidate.is_dir() or candidate.is_file():
            return candidate.resolve()
    raise LoadError(f"{model_folder / path} does not exist; name a conda-pack archive or an environment's folder")
