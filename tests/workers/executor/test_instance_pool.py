import asyncio
import subprocess
from unittest.mock import Mock

import psutil
import pytest

from inferbus.system.errors import LoadError
from inferbus.transfer.pool import Pool
from inferbus_workers.executor.instance_pool import InstancePool
from inferbus_workers.executor.worker_context import WorkerContext
from inferbus_workers.repository.folders import read_model
from kit.repository import add_python


def test_a_process_that_cannot_be_started_leaves_no_descriptor(repository, monkeypatch):
    (source,) = read_model("m", add_python(repository, "m"), None, "")
    pool = InstancePool(source, WorkerContext(Mock(), Pool(), Mock(), 1, True, 0, None, None, Mock()), Mock(), Mock())
    monkeypatch.setattr(subprocess, "Popen", Mock(side_effect=BlockingIOError("too many processes")))

    async def descriptors_after_an_attempt():
        with pytest.raises(LoadError, match="too many processes"):
            await pool.start()
        await asyncio.sleep(0.01)
        return psutil.Process().num_fds()

    async def twice():
        return await descriptors_after_an_attempt(), await descriptors_after_an_attempt()

    first, second = asyncio.run(twice())
    assert second <= first
