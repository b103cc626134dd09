import asyncio
import socket
import time
from unittest.mock import Mock

from inferbus.config.text import parse_config
from inferbus.protocol.messages import Request
from inferbus_workers.devices.batch_times import BatchTimes
from inferbus_workers.devices.scheduler import DeviceScheduler
from inferbus_workers.executor.device_priority import DevicePriority
from inferbus_workers.executor.instance_handle import InstanceHandle
from inferbus_workers.instance import frames


def instance_of(config, scheduler, batch_s, retry=list):
    times, plan = BatchTimes(), Mock(**{"device.scheduler": scheduler, "spec.lanes": 1, "spec.spare_lanes": 0})
    times.observe(1, batch_s)
    priority = DevicePriority(parse_config(config, "config.pbtxt"), Mock(), times, retry)
    (use,) = priority.uses_for(plan, spans_devices=False)
    instance = InstanceHandle(plan, use, Mock(), Mock(), Mock(socket.socket), Mock(), Mock())
    priority.add(Mock(instances=[instance]))
    return instance


async def test_an_urgent_model_does_not_hold_back_the_model_that_it_waits_for():
    scheduler, retried = DeviceScheduler(True), asyncio.Event()
    caller = instance_of('name: "a" optimization { priority: PRIORITY_MAX }', scheduler, 0.01)
    callee = instance_of('name: "b"', scheduler, 1000, retried.set)
    caller.device.start(1, False, now := time.monotonic())
    assert callee.device.ask(False, 1, now) > 0
    caller.data_received(frames.pack_frame(frames.Infer(0, Request("b", []), [], False, False), (), None))
    await retried.wait()
    assert callee.device.ask(False, 1, now) == 0
