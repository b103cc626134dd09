"""Repositories in a real S3 server."""

import os

import pytest

from kit.buckets import CLOUD_VARIABLES, KEYS, Seaweed
from kit.fleet import Fleet
from kit.processes import eventually, inferbus
from kit.repository import BATCHED, add_ensemble, add_model, add_python, parameter, step
from kit.server import floats, json_request, serving

MB = 2**20


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES)]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, os.devnull)
        with Seaweed(tmp_path_factory.mktemp("s3")) as server:
            yield server


def test_a_bucket_is_polled_beside_a_folder(s3, repository, tmp_path):
    def y(model):
        return server.infer(model, {"X": floats([1])})["Y"].item()

    add_python(remote := tmp_path / "remote", "scale", config=BATCHED + parameter("factor", 2))
    add_model(remote, "scale", files={"odd %20#?+ é.bin": (weights := os.urandom(17 * MB)), "empty": b""})
    add_python(remote, "gone")
    s3.upload(remote, "polled/here")
    add_ensemble(repository, "twice", step("scale", {"X": "X"}, {"Y": "M"}), step("scale", {"X": "M"}, {"Y": "Y"}))
    flags = [f"--model-repository=s3://{s3.host}/models/polled/here/", f"--model-cache-dir={tmp_path / 'cache'}"]
    flags += ["--model-control-mode=poll", "--repository-poll-secs=0.1"]
    variables = KEYS | {"COPIED_KEY": KEYS["AWS_SECRET_ACCESS_KEY"]}
    with serving("serve", repository, *flags, **variables, AZURE_STORAGE_KEY="of-another-cloud") as server:
        inherited = server.descendants("inferbus_workers.instance.main")[0].environ()
        assert "AZURE_STORAGE_KEY" in inherited and not {"AWS_SECRET_ACCESS_KEY", "COPIED_KEY"} & inherited.keys()
        assert (y("twice"), y("gone")) == (4, 1)
        assert weights in [path.read_bytes() for path in (tmp_path / "cache").rglob("odd*")]
        s3.put("polled/here/scale/config.pbtxt", (remote / "scale/config.pbtxt").read_bytes().replace(b'"2"', b'"3"'))
        s3.remove("polled/here/gone")
        eventually(lambda: y("twice") == 9)
        eventually(lambda: server.post("/v2/models/gone/infer", json_request(1)).status == 404)


@pytest.mark.parametrize(
    ("keys", "advice"), [(KEYS | {"AWS_SECRET_ACCESS_KEY": "mistaken"}, "403"), ({}, "no credentials were found")]
)
def test_a_bucket_that_refuses_stops_the_start_and_says_why(s3, keys, advice):
    ports = [f"--{name}-port=0" for name in ("http", "grpc", "metrics")]
    result = inferbus("serve", f"--model-repository=s3://http://{s3.host}/models/polled", *ports, **keys)
    assert result.returncode == 1 and advice in result.stderr and "mistaken" not in result.stderr


def test_a_bare_worker_reads_the_bucket_if_it_may_and_otherwise_goes_through_nats(s3, repository, tmp_path):
    add_python(repository, "far", config=BATCHED + parameter("inferbus.labels", "site=far"))
    add_model(repository, "far", files={"weights.bin": os.urandom(MB)})
    s3.upload(repository, "shared")
    with Fleet(tmp_path) as fleet, fleet.worker(f"--model-repository=s3://{s3.host}/models/shared", **KEYS):
        with fleet.worker("--labels=site=far", **KEYS) as trusted:
            trusted.wait_for_log("loaded model 'far'")
            assert fleet.stored_bytes() == 0
            trusted.wait_for_log("models do not get AWS_ACCESS_KEY_ID")
        with fleet.worker("--labels=site=far", **KEYS | {"AWS_SECRET_ACCESS_KEY": "mistaken"}) as refused:
            refused.wait_for_log("loaded model 'far'")
            assert fleet.stored_bytes() // MB == 1
