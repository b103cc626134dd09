"""Each page of the manual is followed with real servers. A new block is run, unless kit/reader.py says why not.

A scene gives a page what its reader would already have. After its `yield`, it checks what came of following the page.
"""

import hashlib
import json
import re
import shutil
import sys
import tomllib
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
import trustme
from onnx import TensorProto, helper

from inferbus_gateway.access.key_file import read_access_config
from kit import networks, tokens
from kit.collector import Collector
from kit.containers import CAN_SYNC
from kit.manual import PAGES, ROOT, blocks_of
from kit.processes import eventually
from kit.reader import Reader, blocks_to_follow
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_model, add_python, step, tensor
from kit.server import floats
from kit.wheels import add_wheel

SCENES = {}
UP = "inferbus up --model-repository examples/models"


@pytest.mark.parametrize("page", list(filter(blocks_to_follow, PAGES)), ids=lambda page: page.stem)
def test_a_reader_can_follow(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    assert page.stem in SCENES or not any(block.file for block in blocks_of(page)), "no scene uses the page's files"
    with Reader() as reader, SCENES.get(page.stem, lambda *_: nullcontext())(reader, page):
        reader.follow(page)


def scene(function):
    SCENES[function.__name__.replace("_", "-")] = contextmanager(function)


def write_certificates():
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path("server.pem")
    certificate.private_key_pem.write_to_path("server.key")


@scene
def getting_started(reader, page):
    yield
    assert "0 errors, 0 warnings" in reader.printed and reader.printed.count("[[60.]]") == 2


@scene
def from_triton(reader, page):
    reader.fills_in = {" /models": " examples/models", "=/models": "=examples/models"}
    yield


@scene
def backends(reader, page):
    add_model(Path("models"), "resnet50", None, {"model.onnx": networks.classifier().SerializeToString()})
    yield
    assert reader.server.infer("resnet50", {"X": networks.images(1)})["Y"].shape == (1, 10)
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    listed = f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
    add_wheel(Path(), "my_backend", "1.0", {"my_backend-1.0.dist-info/entry_points.txt": listed})
    np.save("weights.npy", floats([1], [10]))
    add_model(Path("models"), "m", f'backend: "linear"\n{BATCHED}', {"weights.npy": Path("weights.npy")})
    reader.type('PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"')
    reader.type("inferbus serve --model-repository models")
    assert reader.server.infer("m", {"X": floats([1, 2])})["Y"].tolist() == [[21]]


@scene
def batch(reader, page):
    yield
    assert [json.loads(line)["total"] for line in Path("totals.jsonl").read_text().splitlines()] == [60, 90, 5]
    assert reader.printed.count("999 {'total': array([10020.]") == 2  # the map, and the job
    results = [json.loads(line)["outputs"]["total"] for line in Path("results.jsonl").read_text().splitlines()]
    assert results == [[60], [90], [5]]


@scene
def deploying(reader, page):
    write_certificates()
    Path("etc/producer-alice").mkdir(parents=True)
    Path("etc/producer-alice/nats.password").write_text(password := "a1" * 24)
    reader.fills_in = {
        "/etc/inferbus": "etc",
        "/var/lib/nats": "nats",
        "/var/lib/redis": ".",
        "HOST:4222": f"127.0.0.1:{reader.nats_port}",
        "HOST:6379": f"127.0.0.1:{reader.redis_port}",
        "PASSWORD": password,
        "--sync-each-write": f"--sync-each-write={CAN_SYNC}",
    }
    yield
    assert "[[60.]]" in reader.printed
    assert reader.server.infer("scaled_total", {"values": floats([1, 2])})["total"] == 30


@scene
def check(reader, page):
    left, total = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", 2])] for name in ("left", "total"))
    graph = helper.make_graph([helper.make_node("Add", ["left", "left"], ["total"])], "sum", left, total)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    tensors = tensor("input", "left", dims=[5]) + tensor("output", "total", dims=[2])
    config = f"max_batch_size: 8\n{tensors}dynamic_batching {{ }}\ninstance_group {{ kind: CPU }}\n"
    add_model(Path("models"), "sum", config, {"model.onnx": model.SerializeToString()})
    reader.fills_in = {"inferbus doctor": "inferbus doctor --backend onnxruntime"}  # test_doctor.py tries them all
    yield


@scene
def monitoring(reader, page):
    add_python(Path("examples/models"), "watched", config=BATCHED + blocks_of(page, "protobuf")[0].text)
    reader.type(UP)
    reader.server.post("/v2/repository/models/scale/unload")
    logged = reader.server.wait_for_log(r"(?m)^A\d{4} .*?(\{.*\})")[1]
    with Collector() as collector:
        reader.fills_in = {"MODEL": "watched", "http://collector:4318/v1/traces": collector.url}
        yield
    (shown,) = re.findall(r"(?m)^A\d{4} .*?(\{.*\})", page.read_text())
    assert json.loads(shown).keys() == json.loads(logged).keys() and "model.unload" in reader.printed
    reader.server.infer("scaled_total", {"values": floats([1])})
    reader.server.stop()
    traced = {entry.get("model_name") for entry in json.loads(Path("trace.json").read_text())}
    assert {"scaled_total", "scale", "total"} <= traced


@scene
def fleet(reader, page):
    reader.type(UP)
    reader.fills_in = {"MODEL_FOLDER": "examples/models/total"}
    yield
    assert "served by 2 of 2 workers" in reader.printed
    model = Path("examples/models/total/1/model.py").read_bytes()
    assert hashlib.sha256(model).hexdigest() in Path("examples/models/total/inferbus.sha256").read_text()
    assert "version 2 gets 50%" in reader.printed
    reader.type("inferbus rollout rollback scale")
    answer = reader.server.post("/v2/repository/models/scale/rollout", json.loads(blocks_of(page, "json")[0].text))
    assert answer.status == 200 and answer.json[0]["trial"]["parameter"] == "user"


@scene
def python_models(reader, page):
    yield
    assert "3 passed" in reader.printed
    expected = {"double": [10], "quadruple": [20], "fan_out": [10], "repeat": [5, 10, 15], "counting": [5]}
    assert {folder.name for folder in Path("models").iterdir()} == expected.keys()
    config = Path("models/double/config.pbtxt").read_text()
    for name in expected:
        Path("models", name, "config.pbtxt").write_text(config + DECOUPLED * (name == "repeat"))
    reader.type("inferbus serve --model-repository models")
    with reader.server.stream() as stream:
        for name, values in expected.items():
            stream.send(name, floats([5]))
            assert stream.take(len(values)) == values
    eventually(lambda: reader.server.metric("rows_total", model="counting") == 1)


@scene
def scheduling(reader, page):
    yield
    any_model = """import json, numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    def initialize(self, args):
        self.name = args["model_name"]
    def execute(self, requests):
        return [self.answer({each.name(): each.as_numpy() for each in request.inputs()}) for request in requests]
    def answer(self, inputs):
        y = inputs["X"] + inputs.get("TOTAL_IN", 0)
        more = {"running_total": {"TOTAL_OUT": y}, "small": {"SURE": y > 0}}.get(self.name, {})
        return pb.InferenceResponse([pb.Tensor(name, array) for name, array in ({"Y": y} | more).items()])
"""
    configs = {block.file.partition("/")[0]: block.text for block in blocks_of(page, "protobuf") if block.file}
    del configs["encoder"]  # it has no model file here
    configs |= {"large": BATCHED, "small": BATCHED + tensor("output", "SURE", "BOOL", [1])}
    for name, config in configs.items():
        add_model(Path("models"), name, config, {} if name == "cascade" else {"model.py": any_model})
    limits = re.search(r"`(--rate-limit .*?)`", page.read_text())[1]
    reader.type(f"inferbus serve --model-repository models --cache-config local,size=1048576 {limits}")
    infer = reader.server.infer
    for name in ("batched", "ranked", "limited", "cached", "cached"):
        assert infer(name, {"X": floats([3])})["Y"] == 3
    eventually(lambda: reader.server.statistics("cached")["inference_stats"]["cache_hit"]["count"] == 1)
    totals = [infer("running_total", {"X": floats([x])}, sequence_id=1, sequence_start=x == 1)["Y"] for x in (1, 2)]
    assert totals == [1, 3]
    assert ["second_opinion" in infer("cascade", {"X": floats([x])}) for x in (1, -1)] == [False, True]


@scene
def security(reader, page):
    write_certificates()
    Path("jwks.json").write_text(json.dumps({"keys": list(tokens.PUBLIC.values())}))
    reader.fills_in = {"https://login.example.com/jwks.json": "jwks.json", "https://login.example.com": "login"}
    yield
    assert 'name: "scaled_total"' in reader.printed
    statuses = [
        reader.server.post("/v2/repository/index", headers=each).status for each in ({}, {"admin-key": "SECRET"})
    ]
    assert statuses == [403, 200]
    Path("by_hand.json").write_text(blocks_of(page, "json")[0].text.replace("HASH", "0" * 64))
    assert [key.name for key in read_access_config(Path("by_hand.json")).keys] == ["search"]


@scene
def tuning(reader, page):
    folder = add_model(Path("models"), "resnet50", None, {"model.onnx": networks.classifier().SerializeToString()})
    np.save("inputs.npy", networks.images(16))
    decode = """import io, numpy as np, triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        images = [np.load(io.BytesIO(each.inputs()[0].as_numpy().item())) for each in requests]
        return [pb.InferenceResponse([pb.Tensor("X", image[None])]) for image in images]
"""
    photo = "max_batch_size: 1\n" + tensor("input", "photo", "BYTES", [1])
    add_model(Path("models"), "decode", photo + tensor("output", "X", dims=[3, 8, 8]), {"model.py": decode})
    steps = step("decode", {"photo": "photo"}, {"X": "X"}), step("resnet50", {"X": "X"}, {"Y": "Y"})
    add_ensemble(Path("models"), "vision", *steps, config=photo + tensor("output", "Y", dims=[10]))
    Path("photos").mkdir()
    for number, image in enumerate(networks.images(16)):
        with open(f"photos/{number}.image", "wb") as file:
            np.save(file, image)
    reader.fills_in = {"inferbus perf": "inferbus perf --warm-up 100ms --window 100ms"}
    yield
    assert [report.parent.name for report in sorted(folder.glob("*/optimized.json"))] == ["2", "3"]
    assert "Where the time went" in reader.printed


@scene
def wire_format(reader, page):
    reader.type(UP)
    reader.variables["INFERBUS_NATS"] = reader.cluster["nats"]
    yield
    assert reader.printed.splitlines() == ["(60.0,)", "0 (10.0, 20.0)", "1 (30.0,)"]
    imported = re.findall(r"(?m)^(?:import|from) (\w+)", "".join(block.text for block in blocks_of(page, "python")))
    assert set(imported) - sys.stdlib_module_names == {"msgpack", "nats"}
    Path("call.py").write_text(blocks_of(page, "python")[0].text)
    assert reader.type(f"INFERBUS_NATS={reader.cluster['producers']['producer']} python call.py") == "(60.0,)\n"
