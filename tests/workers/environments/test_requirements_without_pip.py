"""Without pip, a model must not run quietly on other versions than those that it asks for."""

import sys

import pytest

from inferbus.system.errors import LoadError
from inferbus_workers.environments import layered, pip
from inferbus_workers.environments.interpreter import Interpreter


async def test_requirements_are_met_by_the_server_or_the_load_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(pip, "find_runner", lambda: None)
    monkeypatch.setenv("INFERBUS_CACHE_DIR", str(tmp_path))
    server, file = Interpreter(sys.executable, {}), tmp_path / "requirements.txt"
    file.write_text("NumPy>=1\nabsent; python_version < '3'\n")
    assert await layered.prepare(file, server) is server
    for unmet in ("numpy<1", "no-such-package"):
        file.write_text(unmet)
        with pytest.raises(LoadError, match="needs pip"):
            await layered.prepare(file, server)
