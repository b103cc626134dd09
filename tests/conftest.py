import contextlib
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings

from inferbus.system.errors import SetupError
from inferbus.transfer.pool import POISON_VARIABLE
from inferbus_loadtest.bench.kit import other_host as namespaces
from kit.processes import Nats, Redis
from kit.repository import Gate

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=150)
settings.load_profile("seeded")


def pytest_configure(config):
    # No test may find, or disturb, a cluster that the developer is running.
    for name in [name for name in os.environ if name.startswith("INFERBUS_")]:
        del os.environ[name]
    state = tempfile.TemporaryDirectory(prefix="inferbus-test-")
    config.add_cleanup(state.cleanup)
    os.environ.update(XDG_STATE_HOME=state.name, INFERBUS_CLUSTER_FILE=os.path.join(state.name, "cluster.json"))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on that it ignores it
    os.environ[POISON_VARIABLE] = "1"  # for the servers too, so that a late reader of a released block fails a test


@pytest.fixture(scope="module", params=["serve", "up"])
def command(request):
    return request.param


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    return request.param


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def nats(tmp_path):
    with Nats(tmp_path) as server:
        yield server


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def other_host():
    """Our address on the cable to a network namespace, and how to run a command there."""
    with contextlib.ExitStack() as stack:
        try:
            host = stack.enter_context(namespaces.other_host())
        except SetupError as error:
            pytest.skip(str(error))
        yield host


@pytest.fixture
def stream(server):
    with server.stream() as opened:
        yield opened


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as executor:
        yield executor


@pytest.fixture
def gate(tmp_path, threads):
    """It opens before `threads` are waited for."""
    yield (gate := Gate(tmp_path / "gate"))
    gate.open()


def pytest_make_parametrize_id(val, argname):
    """Bytes can hold the time, as gzip's do, and parallel runs need every process to give a test the same name."""
    return argname if isinstance(val, bytes) else None
