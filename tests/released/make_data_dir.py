"""Has a release of inferbus fill a data folder, and packs it for tests/system/test_released_data.py.

    python tests/released/make_data_dir.py /path/to/that/release/bin/inferbus tests/released/0.1.0.tar.xz

The archive holds the folder `data`, the repository `models`, a model `later` for which jobs wait, and `made.json`
with the keys and the jobs' ids. 0.1.0.tar.xz is from commit 6e821a5, nats-server 2.9.10 and Redis 7.0.15.
"""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
import urllib.request
from pathlib import Path

ROWS = 300  # several parts
KEEP_S = 100 * 365 * 24 * 3600
# A release keeps results for a year at most, and the test must pass for longer. Nothing else is changed.
LONGER_KEEPING = f"import inferbus.jobs.records as records; records.MAX_KEEP_S = {KEEP_S}"
CONFIG = """backend: "python" max_batch_size: 8
input { name: "X" data_type: TYPE_INT64 dims: [1] } output { name: "Y" data_type: TYPE_INT64 dims: [1] }
"""
CODE = """import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("Y", r.inputs()[0].as_numpy() + %d)]) for r in requests]
"""


def write_model(folder, *addends):
    """Version N adds the Nth number."""
    for version, addend in enumerate(addends, 1):
        (folder / str(version)).mkdir(parents=True, exist_ok=True)
        (folder / str(version) / "model.py").write_text(CODE % addend)
    (folder / "config.pbtxt").write_text(CONFIG)
    return folder


def fill(inferbus, url):
    def run(*arguments):
        return subprocess.check_output([inferbus, *map(str, arguments)], text=True).strip()

    def call(path, body=None):
        headers = {"Authorization": f"Bearer {keys['red']}"}
        request = urllib.request.Request(f"{url}/v2/{path}", body and json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def submit(model, key, **fields):
        rows = [{"X": [number]} for number in range(ROWS)]
        return call(f"models/{model}/jobs", {"key": key, "rows": rows, "keep_secs": KEEP_S, **fields})["id"]

    run("models", "push", write_model(Path("first/pushed"), 10))
    run("models", "push", write_model(Path("second/pushed"), 20))
    run("rollout", "hold", "pushed")
    run("models", "push", write_model(Path("third/pushed"), 20, -666))
    write_model(Path("models/local"), 1, -666)
    for model in ("pushed", "local"):
        run("rollout", "start", model, 2)
        run("rollout", "rollback", model)
    keys = {
        "admin": run("keys", "create", "admin", "--role=admin"),
        "red": run("keys", "create", "red", "--rate=5000"),
        "revoked": run("keys", "create", "revoked"),
    }
    run("keys", "revoke", "revoked")
    jobs = {
        "finished": submit("pushed", "finished"),
        "waiting": submit("later", "waiting"),
        "open": submit("later", "open", more=True),
        "cancelled": submit("later", "cancelled"),
    }
    call(f"jobs/{jobs['cancelled']}/cancel", {"": ""})
    while call(f"jobs/{jobs['finished']}")["state"] != "done":
        time.sleep(0.2)
    producer = Path("data/producer-red/nats.password").read_text().strip()
    return {"keys": keys, "jobs": jobs, "rows": ROWS, "producer_password": producer}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "__pycache__" in member.name else member


def main(inferbus, archive):
    Path("sitecustomize.py").write_text(LONGER_KEEPING)
    os.environ.update(INFERBUS_CLUSTER_FILE=os.path.abspath("cluster.json"), XDG_CACHE_HOME=os.path.abspath("cache"))
    os.environ.update(LOGNAME="operator")  # for the audit log
    write_model(Path("models/local"), 1)
    write_model(Path("later"), 300)
    flags = ["--model-repository=models", "--data-dir=data", "--producer=red"]
    flags += [f"--{service}-port=0" for service in ("http", "grpc", "metrics")]
    variables = os.environ | {"PYTHONPATH": os.getcwd()}
    with subprocess.Popen([inferbus, "up", *flags], env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(match[1] for line in server.stdout if (match := re.match(r"HTTP +(\S+)", line)))
            Path("made.json").write_text(json.dumps(fill(inferbus, url), indent=1))
        finally:
            server.terminate()
    with tarfile.open(archive, "w:xz") as packed:
        for name in ("data", "models", "later", "made.json"):
            packed.add(name, filter=anonymous)


if __name__ == "__main__":
    arguments = [os.path.abspath(argument) for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(*arguments)
