import json

import redis

from inferbus import Client
from kit.processes import eventually
from kit.repository import add_python
from kit.server import serving


def redis_of(server):
    return redis.Redis.from_url(json.loads(server.cluster_file.read_text())["redis"])


def test_a_data_dir_serves_one_cluster_at_a_time_and_keeps_jobs_and_redis_between_them(repository, tmp_path):
    add_python(repository, "m")
    flag = f"--data-dir={tmp_path / 'my data'}"
    with serving("up", repository, flag) as first:
        redis_of(first).set("kept", "yes")
        with Client(first.nats_url) as client:
            done, waiting = (client.jobs.submit(model, range(30)) for model in ("m", "new"))
            list(client.jobs.results(done.id))
        rival = serving("up", repository, flag)
        try:
            rival.wait_for_log("another `inferbus up` uses --data-dir")
        finally:
            rival.stop()
    add_python(repository, "new")
    with serving("up", repository, flag) as second, Client(second.nats_url) as client:
        for job in (done, waiting):
            assert [result.outputs["Y"].item() for result in client.jobs.results(job.id)] == list(range(30))
        assert eventually(lambda: redis_of(second).get("kept")) == b"yes"
