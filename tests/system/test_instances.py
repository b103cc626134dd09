"""An instance's process: what it is given, what ends it, and what ends with it."""

import psutil
import pytest

from kit.processes import eventually, is_running
from kit.repository import BATCHED, DECOUPLED, IN_PLACE, add_model, add_python, parameter
from kit.server import json_request, serving

HANGS_SOON = parameter("inferbus.hang_timeout_secs", 1)


def add_source(repository, name, source, config=BATCHED):
    add_model(repository, name, f'backend: "python"\n{config}', {"model.py": source})


def test_a_model_gets_the_servers_variables_but_not_its_passwords(repository):
    add_python(repository, "echo")
    secrets = {
        "INFERBUS_CACHE_CONFIG": "local,size=987654",
        "INFERBUS_A_LATER_SETTING": "987654",
        "TRITONCACHE_REDIS_PASSWORD": "987654",
    }
    with serving("serve", repository, MODELS_OWN="kept", **secrets) as server:
        (instance,) = server.descendants("inferbus_workers.instance.main")
        variables = instance.environ()
    assert variables["MODELS_OWN"] == "kept" and not variables.keys() & secrets.keys()


STARTS_A_PROGRAM = """
import subprocess, time

class TritonPythonModel:
    def initialize(self, args):
        subprocess.Popen(["sleep", "30"])

    def execute(self, requests):
        time.sleep(30)
"""


@pytest.mark.parametrize("ending", ["hang", "crash", "unload", "server killed"])
def test_the_programs_that_a_model_starts_end_with_its_instance(repository, ending):
    add_source(repository, "parent", STARTS_A_PROGRAM, BATCHED + HANGS_SOON + parameter("inferbus.at_most_once", 1))
    with serving("serve", repository, "--model-control-mode=explicit", "--load-model=parent") as server:
        (program,) = server.descendants("sleep")
        if ending == "hang":
            server.post("/v2/models/parent/infer", json_request(1))
        elif ending == "unload":
            server.post("/v2/repository/models/parent/unload")
        else:
            (program.parent() if ending == "crash" else psutil.Process(server.child.pid)).kill()
        eventually(lambda: not is_running(program), patience_s=5)


HANGS_WHILE_TOLD = """
import os, time

class TritonPythonModel:
    def initialize(self, args):
        self.flags = args["model_repository"]
        self.hang_if("initialize")

    def execute(self, requests):
        self.hang_if("execute")

    def hang_if(self, name):
        if os.path.exists(f"{self.flags}/{name}"):
            time.sleep(300)
"""
WARMS_UP = 'model_warmup { name: "w" inputs { key: "X" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }'


def test_a_load_a_warm_up_or_a_restart_that_hangs_is_ended(repository, threads):
    def load(name):
        return server.post(f"/v2/repository/models/{name}/load")

    for name, config in {"loading": BATCHED, "warming": BATCHED + WARMS_UP, "restarting": BATCHED}.items():
        add_source(repository, name, HANGS_WHILE_TOLD, config + IN_PLACE)
    (repository / "loading/initialize").touch(), (repository / "warming/execute").touch()
    flags = "--model-control-mode=explicit", "--load-model=restarting", "--load-timeout-secs=4"
    with serving("serve", repository, *flags) as server:
        (repository / "restarting/initialize").touch()
        server.descendants("restarting_0")[0].kill()
        for answer in threads.map(load, ["loading", "warming"]):
            assert "within 4 s; if it is slow and not hung, raise --load-timeout-secs" in answer.json["error"]
        assert not (server.descendants("loading_0") or server.descendants("warming_0"))
        (repository / "loading/initialize").unlink(), (repository / "restarting/initialize").unlink()
        assert load("loading").status == 200
        eventually(lambda: server.get("/v2/models/restarting/ready").status == 200)
        assert "cannot restart restarting_0: version 1 did not load" in server.log


STOPS_ITS_LOOP = """
import sys, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    async def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        if x.item() == 1:
            sys.exit(3)
        response = pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])
        requests[0].get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        if x.item() == 2:
            time.sleep(30)
"""


@pytest.mark.parametrize(("x", "words"), [(1, "exited with status"), (2, "ended as hung")])
def test_a_decoupled_model_whose_event_loop_exits_or_hangs_is_replaced(repository, x, words):
    add_source(repository, "looping", STOPS_ITS_LOOP, BATCHED + DECOUPLED + HANGS_SOON)
    with serving("serve", repository, "--request-timeout-secs=3") as server:
        for each in (x, 0):
            server.post("/v2/models/looping/generate", {"X": each})
        assert words in server.log
        eventually(lambda: server.post("/v2/models/looping/generate", {"X": 0}).status == 200)


CANCELS_FROM_A_THREAD = """
import json, threading
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        orders = json.loads(requests[0].parameters())
        call = pb_utils.InferenceRequest(model_name="streamer", inputs=requests[0].inputs(), parameters=orders)
        responses = call.exec(decoupled=True)
        next(responses)
        threading.Timer(0.2, responses.cancel).start()
        return list(responses)
"""


def test_cancelling_a_called_stream_wakes_the_thread_that_reads_it(repository, gate):
    add_source(repository, "caller", CANCELS_FROM_A_THREAD)
    add_python(repository, "streamer", "streamer", BATCHED + DECOUPLED)
    with serving("serve", repository, "--request-timeout-secs=5", "--exit-timeout-secs=1") as server:
        answer = server.post("/v2/models/caller/infer", json_request(1, parameters=gate.parameters))
    assert "the call was cancelled" in answer.json["error"]
