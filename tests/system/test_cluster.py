"""Gateways and workers as separate commands, as they are deployed."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np

from kit.processes import INFERBUS, Nats, Process, Redis, eventually, free_port
from kit.repository import BATCHED, add_ensemble, add_python, parameter, step, tensor
from kit.server import Server, floats, json_request

ROOT = Path(__file__).parents[2]


def worker(repository, nats_url, redis_url, *flags, name="worker", prefix=()):
    command = [*prefix, *INFERBUS, "worker", f"--model-repository={repository}", *flags]
    return Process(command, repository.parent / f"{name}.log", INFERBUS_NATS=nats_url, INFERBUS_REDIS=redis_url)


def test_processes_start_in_any_order(repository, tmp_path):
    add_python(repository, "echo")
    nats_port, redis_port = free_port(), free_port()
    urls = f"nats://127.0.0.1:{nats_port}", f"redis://127.0.0.1:{redis_port}"
    gateway = Server("gateway", tmp_path, f"--nats={urls[0]}", f"--redis={urls[1]}")
    with worker(repository, *urls) as early:
        for process in (gateway, early):
            process.wait_for_log("cannot connect to NATS")
        with Nats(tmp_path, nats_port), Redis(tmp_path, redis_port), gateway:
            assert gateway.infer("echo", {"X": floats([3])})["Y"].item() == 3


def test_a_fleet_shares_its_work_and_exports_each_count_once(repository, tmp_path, nats, redis, threads, gate):
    add_python(repository, "echo")
    flags = f"--nats={nats.url}", f"--redis={redis.url}", "--min-workers=2"
    with ExitStack() as stack:
        workers = [stack.enter_context(worker(repository, nats.url, redis.url, name=name)) for name in "ab"]
        gateways = [stack.enter_context(Server("gateway", tmp_path, *flags)) for _ in range(2)]
        held = threads.submit(gateways[0].infer, "echo", {"X": floats([1])}, parameters=gate.parameters)
        gate.wait_until("entered")
        calls = [threads.submit(gateways[1].infer, "echo", {"X": floats([2])}) for _ in range(5)]
        eventually(lambda: sum(call.done() for call in calls) >= 4)  # the busy worker holds at most one more
        gate.open()
        assert [call.result()["Y"].item() for call in (held, *calls)] == [1, 2, 2, 2, 2, 2]
        eventually(lambda: gateways[1].statistics("echo")["inference_count"] == 6)
        assert [gateway.metric("nv_inference_count") for gateway in gateways] == [6, None]
        assert [each.stop() for each in workers] == [0, 0]
        eventually(lambda: gateways[0].get("/v2/health/ready").status != 200)
        assert gateways[0].post("/v2/models/echo/infer", json_request(1)).status == 503


def test_the_last_worker_drains_a_model_before_the_one_that_it_calls(repository, tmp_path, nats, redis, threads, gate):
    add_python(repository, "echo")
    add_python(repository, "forward", "forward")
    with (
        worker(repository, nats.url, redis.url) as only,
        Server("gateway", tmp_path, f"--nats={nats.url}", f"--redis={redis.url}") as gateway,
    ):
        assert gateway.infer("forward", {"X": floats([1])})["Y"].item() == 1
        held = threads.submit(gateway.infer, "forward", {"X": floats([2])}, parameters=gate.parameters)
        gate.wait_until("entered")
        only.child.terminate()
        eventually(lambda: gateway.get("/v2/models/echo/ready").status != 200)
        gate.open()
        assert held.result()["Y"].item() == 2


def test_a_hundred_megabytes_cross_between_hosts_on_a_default_nats(repository, tmp_path, other_host):
    address, there = other_host
    add_python(repository, "double", config=BATCHED + parameter("factor", 2))
    branches = "abcde"
    add_python(repository, "add", "add", BATCHED.replace('"X"', '"a"') + "".join(tensor("input", n) for n in "bcde"))
    join = step("add", {name: name for name in branches}, {"Y": "Y"})
    add_ensemble(repository, "fan", join, *(step("double", {"X": "X"}, {"Y": name}) for name in branches))
    sent = np.arange(25_000_000, dtype=np.float32)[None] % 1000
    with (
        Nats(tmp_path, host=address) as nats,
        Redis(tmp_path, host=address) as redis,
        worker(repository, nats.url, redis.url, name="far", prefix=there),
        worker(repository, nats.url, redis.url, "--model-control-mode=explicit", "--load-model=double", name="near"),
        Server("gateway", tmp_path, f"--nats={nats.url}", f"--redis={redis.url}", "--min-workers=2") as gateway,
    ):
        # More steps than the far worker has room for, so that some cross back to the near one.
        assert np.array_equal(gateway.infer("fan", {"X": sent})["Y"], sent * 2 * len(branches))
