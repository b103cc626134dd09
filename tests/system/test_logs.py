import json
import os
import re
from pathlib import Path

import psutil
import pytest
from onnx import TensorProto, helper

from inferbus_gateway.access.records import new_secret
from kit.processes import free_port, inferbus
from kit.repository import add_model, tensor
from kit.server import Server, serving

LOOSE_TONGUE = """
import logging, os, threading
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        action, text = (each.decode() for each in requests[0].inputs()[0].as_numpy())
        if action == "raise":
            try:
                float(text)
            except ValueError as error:
                raise KeyError(text) from error
        if action == "thread":
            (thread := threading.Thread(target=float, args=(text,))).start()
            thread.join()
        if action == "unload":
            pb_utils.unload_model(text)
        if action == "say":
            pb_utils.Logger.log_error(f"logged {text}")
            logging.error("own %s", text)
            os.write(2, b"native \\xff" + text.encode() + b"\\n")
            print("printed", text)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", requests[0].inputs()[0].as_numpy())])]

    def finalize(self):
        print("last words", end="")
"""
CONFIG = 'backend: "python"\n' + tensor("input", "X", "BYTES") + tensor("output", "Y", "BYTES")
FORGED = 'E0101 00:00:00.000000 1 forged.py:1] {"level": "audit"}'
HOSTILE = (
    f"a\n{FORGED}\r{FORGED}\u2028{FORGED}\x1b[2K Bearer sesame0123456789 nats://u:sesame@h {(KEY := new_secret())}"
)
PASSWORD = "sesame-0123456789"


def ask(server, action, text):
    body = {"inputs": [{"name": "X", "datatype": "BYTES", "shape": [2], "data": [action, text]}]}
    return server.post("/v2/models/talker/infer", body)


@pytest.fixture
def repository(repository):
    add_model(repository, "talker", CONFIG, {"model.py": LOOSE_TONGUE})
    return repository


def test_no_process_logs_a_tensor_a_credential_or_a_forged_line(command, repository):
    table = helper.make_tensor("table", TensorProto.FLOAT, [1], [0])
    ports = [
        [helper.make_tensor_value_info(*each, [1])] for each in (("X", TensorProto.INT64), ("Y", TensorProto.FLOAT))
    ]
    graph = helper.make_graph([helper.make_node("Gather", ["table", "X"], ["Y"])], "lookup", *ports, [table])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    add_model(repository, "lookup", None, {"model.onnx": model.SerializeToString()})
    port = free_port()
    flags = ["--log-verbose=9", "--log-format=json", f"--http-port={port}"]
    server = Server(command, repository.parent, f"--model-repository={repository}", *flags)
    try:
        server.wait_for_log("the server has started")
        server.http = f"127.0.0.1:{port}"
        assert "private words" in ask(server, "raise", "private words").json["error"]
        assert "987654321" in server.post("/v2/models/lookup/generate", {"X": 987654321}).json["error"]
        assert ask(server, "thread", "private words").status == ask(server, "say", HOSTILE).status == 200
        server.wait_for_log("printed a")
        as_json = server.log
        server.post("/v2/logging", {"log_format": "default"})
        server.wait_for_log(r"(?m)^A\d{4} ")
        ask(server, "say", HOSTILE)
    finally:
        server.stop()
    records = [json.loads(line) for line in as_json.splitlines()]
    assert {record["format"] for record in records} == {1} and "audit" not in {record["level"] for record in records}
    said = {record["message"].removeprefix("talker_0: ").split()[0]: record["level"] for record in records}
    assert {
        "logged": "error",
        "ERROR:root:own": "output",
        "native": "output",
        "printed": "output",
    }.items() <= said.items()
    assert re.search(r"model.py.*line 10.*ValueError.*model.py.*line 12.*KeyError", as_json)
    assert "last words" in server.log and server.log.count("forged.py") >= 24
    assert not re.search(rf"{KEY}|987654321|private words|sesame|\x1b|(?m:^)(E0101|\{{\"level)", server.log)
    assert not any(line.startswith("E0101") for line in server.log.splitlines())


def test_flags_show_error_text_and_pass_output_through(repository):
    with serving("serve", repository, "--log-error-text", "--log-model-output=raw") as server:
        ask(server, "raise", "private words")
        ask(server, "say", "plainly")
        server.wait_for_log("(?m)^printed plainly$")
        assert "KeyError: 'private words'" in server.log and "failed a request: " in server.log


def test_control_actions_are_audited_whatever_the_levels(repository):
    quiet = [f"--log-{level}=false" for level in ("info", "warning", "error")]
    with serving("up", repository, "--model-control-mode=explicit", *quiet) as server:
        server.post("/v2/repository/models/talker/load")
        server.post(f"/v2/repository/models/x%0A{FORGED.split()[0]}/load")
        ask(server, "unload", "other")
        with server.client("grpc") as client:
            client.unload_model("talker")
            client.update_log_settings({"log_verbose_level": 1})
            client.update_trace_settings(settings={"trace_rate": "5"})
            client.unregister_system_shared_memory()
        server.get("/v2/logging")
        place = {"INFERBUS_CLUSTER_FILE": str(server.cluster_file)}
        kept = json.loads(inferbus("audit", "--json", **place).stdout)
        table = inferbus("audit", "--outcome=failed", **place).stdout
    assert [json.loads(text) for text in re.findall(r"(?m)^A\d{4} .*?\] (.*)", server.log)] == kept
    assert [(record["action"], record["outcome"]) for record in kept] == [
        ("model.load", "done"),
        ("model.load", "failed"),
        ("model.unload", "done"),
        ("model.unload", "done"),
        ("settings.log", "done"),
        ("settings.trace", "done"),
        ("shared_memory.unregister", "done"),
    ]
    assert (kept[0]["who"], kept[0]["source"], kept[0]["target"]) == ("anonymous", "127.0.0.1", "talker")
    assert kept[2]["who"] == "model talker"
    assert len(table.splitlines()) == 2 and "x\\nE0101" in table


def test_a_model_finds_no_credentials_in_its_own_process_or_its_workers(repository):
    entries = [f"--cache-config=redis,{each}" for each in ("host=127.0.0.1", f"port={free_port()}", "password=tiny")]
    variables = {
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "A_COPY": f"x{PASSWORD}",
        "CACHE_URL": "redis://:tiny@host",
        "AWS_PROFILE": "server",
        "SHARED_URL": "redis://:tiny@host",
        "AWS_REGION": "tiny",
    }
    given = ["--model-env=AWS_PROFILE=models", "--model-env=SHARED_*"]
    with serving("serve", repository, *entries, *given, **variables) as server:
        (instance,) = server.descendants("inferbus_workers.instance.main")
        inherited = {name: value for name, value in instance.environ().items() if name in variables}
        files = {file.path for file in instance.open_files()}
        arguments = psutil.Process(server.child.pid).cmdline()
        environ = Path(f"/proc/{server.child.pid}/environ")
        assert environ.stat().st_uid == 0
        if os.getuid() == 0:
            assert b"AWS_SECRET_ACCESS_KEY=***" in (held := environ.read_bytes()) and PASSWORD.encode() not in held
    assert variables.pop("CACHE_URL") and inherited == variables | {"AWS_PROFILE": "models"}  # it reads no bucket
    assert all(path.endswith(".log") for path in files)
    assert "--cache-config=redis,password=****" in arguments
    assert "models do not get CACHE_URL;" in server.log


def test_a_misspelt_flag_is_not_repeated_with_its_password():
    refusal = inferbus("worker", f"--redsi=redis://:{PASSWORD}@host").stderr
    assert "--redsi=redis://***@host" in refusal and PASSWORD not in refusal


def test_a_model_that_check_imports_gets_no_credentials(repository, tmp_path):
    tells = f"import os; open({str(tmp_path / 'seen')!r}, 'w').write(repr(os.environ))\n{LOOSE_TONGUE}"
    add_model(repository, "talker", CONFIG, {"model.py": tells})
    given = {"INFERBUS_REDIS": f"redis://:{PASSWORD}@host", "AZURE_STORAGE_KEY": PASSWORD, "MODELS_OWN": "kept"}
    assert inferbus("check", repository, **given).returncode == 0
    assert "MODELS_OWN" in (seen := (tmp_path / "seen").read_text()) and PASSWORD not in seen
