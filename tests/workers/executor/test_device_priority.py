import asyncio
import socket
from unittest.mock import Mock

import pytest

from inferbus.config.text import parse_config
from inferbus.protocol.messages import Request
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.devices.scheduler import DeviceScheduler
from inferbus_workers.executor.device_priority import DevicePriority
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.instance import frames


def added(priority, scheduler, count, batch_s):
    instances = [InstanceHandle(Mock(), Mock(), Mock(socket.socket), Mock()) for _ in range(count)]
    priority.add(Mock(instances=instances, **{"plan.device.scheduler": scheduler}))
    for observe in instances[0].observers * 20:
        observe(1, batch_s)
    return instances


def priority_of(text, retry=list):
    return DevicePriority(parse_config(text, "config.pbtxt"), Mock(), BatchTimes(), retry)


@pytest.mark.parametrize(("slow_s", "expected"), [(0.5, "ffs"), (0.015, "fsf")])
async def test_of_unequal_gpus_the_one_that_would_finish_first_is_used_first(slow_s, expected):
    priority = priority_of('name: "m"')
    priority.spans_devices = True
    slow, fast = added(priority, DeviceScheduler(True), 1, slow_s), added(priority, DeviceScheduler(True), 2, 0.01)
    assert "".join("f" if instance in fast else "s" for instance in priority.quickest_first(slow + fast)) == expected


async def test_an_urgent_model_does_not_hold_back_the_model_that_it_waits_for():
    scheduler, retried = DeviceScheduler(True), asyncio.Event()
    caller, callee = (
        priority_of('name: "a" optimization { priority: PRIORITY_MAX }'),
        priority_of('name: "b"', retried.set),
    )
    (calling,), (called,) = added(caller, scheduler, 1, 0.01), added(callee, scheduler, 1, 1000)
    calling.execute([frames.InstanceRequest(0, [], (), 1, "", None)], Mock())
    assert not callee.may_start(called, False, 1)
    calling.data_received(frames.pack_frame(frames.Infer(0, Request("b", []), [], False), (), None))
    await retried.wait()
    assert callee.may_start(called, False, 1)
