"""A file of hashed keys and limits."""

import fcntl
import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pydantic

from inferbus.system.errors import SetupError
from inferbus_gateway.access.records import AccessConfig, describe

MAX_BYTES = 64 * 2**20


def read_access_config(path: Path) -> AccessConfig:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES} bytes")
        # A misspelt limit or expiry must not pass for none.
        return AccessConfig.model_validate(json.loads(data), extra="forbid")
    except OSError as error:
        problem = f"{error.strerror}; `inferbus keys create NAME --keys-file FILE` makes one"
    except pydantic.ValidationError as error:
        problem = describe(error)
    except (ValueError, RecursionError) as error:
        problem = f"expected JSON: {error}"
    raise SetupError(f"cannot read the keys file {path}: {problem}")


@contextmanager
def editing(path: Path) -> Iterator[AccessConfig]:
    """One editor at a time, and a server never reads half a file."""
    path = path.resolve()
    try:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield (access_config := read_access_config(path) if path.exists() else AccessConfig())
            _replace(path, access_config.model_dump_json(indent=2, exclude_none=True) + "\n")
        finally:
            os.close(folder)
    except OSError as error:
        raise SetupError(f"cannot write the keys file {path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():  # or the server's user might no longer be able to read it
            before = path.stat()
            os.chown(draft, before.st_uid, before.st_gid)
            draft.chmod(stat.S_IMODE(before.st_mode))
        else:
            draft.chmod(0o600)
        draft.replace(path)
