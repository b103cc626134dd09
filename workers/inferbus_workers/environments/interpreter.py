"""A Python and the variables that it runs under. Commands run on it cannot outlive their caller."""

import asyncio
import contextlib
import dataclasses
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from inferbus.system.errors import LoadError
from inferbus.system.host import describe_exit
from inferbus.system.processes import Fuse, wait_for_exit

Variables = dict[str, str]

_LAST_LINES = 15
_LAST_BYTES = 4000


class CommandFailed(LoadError):
    """Its message says how the command ended, and gives its last lines."""


@dataclass(frozen=True)
class Interpreter:
    python: str
    variables: Variables
    launcher: tuple[str, ...] = ()  # a command that ends by replacing itself with its arguments

    def command(self, *arguments: str | Path) -> list[str]:
        return [*self.launcher, self.python, *map(str, arguments)]

    def setting(self, **variables: str) -> Self:
        return dataclasses.replace(self, variables=self.variables | variables)

    def searching_first(self, variable: str, folder: Path) -> Self:
        return self.setting(**{variable: os.pathsep.join(filter(None, [str(folder), self.variables.get(variable)]))})

    async def run(self, *arguments: str | Path, cwd: Path = Path("/")) -> str:
        """Give what the command prints, or raise `CommandFailed`."""
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors, "cwd": cwd}
            try:
                child = subprocess.Popen(self.command(*arguments), env=self.variables, process_group=0, **options)
            except OSError as error:
                raise CommandFailed(f"could not be started: {error}") from None
            exited = asyncio.ensure_future(wait_for_exit(child))
            try:
                with contextlib.closing(Fuse(child.pid)):
                    await asyncio.shield(exited)
            finally:
                await exited
            if child.returncode:
                raise CommandFailed(f"{describe_exit(child.returncode)}:\n{_last_lines(errors) or _last_lines(output)}")
            output.seek(0)
            return output.read().decode(errors="replace")


def _last_lines(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _LAST_BYTES))
    return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:])
