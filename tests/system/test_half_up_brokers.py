"""A cluster with keys and limits, on a Redis whose memory is full for longer than a worker's lease."""

import time
from concurrent.futures import ThreadPoolExecutor

from redis import Redis

from inferbus.registry.base import LEASE_S
from kit.keys import bearer
from kit.processes import INFERBUS, Process, eventually, inferbus
from kit.repository import add_python
from kit.server import Server, json_request


def test_inference_keys_and_limits_go_on_while_redis_is_full_and_all_recovers(tmp_path, nats, redis):
    models, brokers = add_python(tmp_path / "models", "echo").parent, [f"--redis={redis.url}", f"--nats={nats.url}"]
    free = inferbus("keys", "create", "free", "--role=admin", *brokers).stdout.strip()
    limited = inferbus("keys", "create", "limited", "--rate=0.001", "--burst=2", *brokers).stdout.strip()

    def status(gateway, key):
        return gateway.post("/v2/models/echo/infer", json_request(1), bearer(key)).status

    def statistics(_number=0):
        return gateway.send("GET", "/v2/models/echo/stats", headers=bearer(free))

    with (
        Process([*INFERBUS, "worker", f"--model-repository={models}", *brokers], tmp_path / "log") as worker,
        Server("gateway", tmp_path, *brokers) as gateway,
        Redis.from_url(redis.url) as client,
        ThreadPoolExecutor(300) as threads,
    ):
        worker.wait_for_log("the worker is ready")
        eventually(lambda: status(gateway, free) == 200)
        assert {answer.status for answer in threads.map(statistics, range(300))} == {200}

        client.config_set("maxmemory", 1)
        leases_end_at, answered = time.monotonic() + LEASE_S + 1.5, 1
        refused = inferbus("keys", "create", "another", *brokers)
        assert refused.returncode == 1 and "its memory is full" in refused.stderr and "Traceback" not in refused.stderr
        with Server("gateway", tmp_path, *brokers) as newcomer:
            while time.monotonic() < leases_end_at or answered == 1:
                assert (status(gateway, free), status(newcomer, free)) == (200, 200)
                answered += 2
                time.sleep(0.1)
            assert [status(newcomer, key) for key in ("wrong", limited, limited, limited)] == [401, 200, 200, 429]
        assert gateway.metric("inferbus_redis_refuses_writes") == 1
        assert "through Redis again" not in newcomer.log and gateway.log.count("its memory is full") == 1

        client.config_set("maxmemory", 0)
        eventually(lambda: statistics().json["model_stats"][0]["inference_count"] == answered + 2)
        eventually(lambda: gateway.metric("inferbus_redis_refuses_writes") == 0)
        assert status(gateway, free) == 200
