import logging
import os

import pytest

from inferbus.system.host import usable_cores, usable_memory_bytes
from inferbus.system.logs import add_handler


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 64), ("250000 100000", 3), ("50000 100000", 1)])
def test_a_container_quota_limits_the_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    (tmp_path / "cpu.max").write_text(quota)
    assert usable_cores(tmp_path) == cores


def test_a_container_limit_limits_the_memory(tmp_path):
    (tmp_path / "memory.max").write_text("1000000\n")
    assert usable_memory_bytes(tmp_path) == 1_000_000


def test_a_message_cannot_pass_for_two_log_records(capsys):
    add_handler(logger := logging.Logger("alone"), logging.INFO)
    logger.info("first\n2026-01-01 ERROR forged\rthird")
    assert [line.startswith(" ") for line in capsys.readouterr().err.splitlines()] == [False, True, True]
