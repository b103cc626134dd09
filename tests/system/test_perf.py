import csv
import http.server
import json
import threading

import pytest
import trustme

from inferbus_cli.main import main
from inferbus_loadtest.bench.kit.simulated import write_simulated
from kit.keys import add_key
from kit.processes import free_port
from kit.repository import add_ensemble, step, tensor
from kit.server import serving

QUICK = ["--warm-up=0", "--window=100ms", "--max-time=10s", "--stability=1000"]
BATCH_MS = 10


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    repository = tmp_path_factory.mktemp("perf") / "models"
    write_simulated(repository, "slow", BATCH_MS, 0, config={"dynamic_batching": None})
    write_simulated(repository, "quick", 1, 0)
    config = "max_batch_size: 8\n" + tensor("input", "X", "INT64", [1]) + tensor("output", "Y", "INT64", [1])
    steps = step("quick", {"X": "X"}, {"Y": "middle"}), step("slow", {"X": "middle"}, {"Y": "Y"})
    add_ensemble(repository, "both", *steps, config=config)
    return repository


@pytest.fixture(scope="module")
def server(models):
    with serving("up", models) as server:
        yield server


@pytest.fixture
def perf(capsys):
    def run(*arguments, as_json=True):
        main(["perf", *QUICK, *arguments, *["--json"] * as_json])
        return json.loads(capsys.readouterr().out) if as_json else capsys.readouterr().out

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit):
            main(["perf", *QUICK, *arguments])
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("protocol", ["http", "grpc", "nats"])
def test_the_figures_agree_with_each_other_and_with_the_server(server, perf, protocol):
    before = server.statistics("slow")["inference_count"]
    url = server.nats_url if protocol == "nats" else f"{protocol}://{getattr(server, protocol)}"
    [run] = perf("slow", f"--url={url}", "--concurrency=3", "--batch-size=2")
    assert (run["protocol"], run["concurrency"], run["failed"]) == (protocol, 3, 0)
    assert 0 < run["throughput"] <= 1.2 * 2 * 1000 / BATCH_MS
    assert run["throughput"] / 2 * run["latency_ms"]["mean"] / 1000 == pytest.approx(3, rel=0.3)  # Little's law
    assert BATCH_MS <= run["stages"][0]["compute_ms"] < run["latency_ms"]["mean"]
    assert server.statistics("slow")["inference_count"] - before >= run["requests"] > 0


def test_an_ensemble_shows_which_step_keeps_requests_waiting(server, perf, tmp_path):
    printed = perf("both", f"--url={server.http}", "--concurrency=12", f"--csv={tmp_path}/runs.csv", as_json=False)
    assert "waiting for 'slow', whose requests run one by one: it has no dynamic_batching" in printed
    [row] = csv.DictReader((tmp_path / "runs.csv").read_text().splitlines())
    assert float(row["slow.queue_ms"]) > float(row["quick.queue_ms"])
    assert float(row["slow.mean_batch_size"]) == 1


def test_several_models_get_each_rate_at_once(server, perf):
    runs = perf("quick", "slow", f"--url={server.http}", "--rate=150,300", "--max-time=400ms")
    assert [(run["model"], run["rate"]) for run in runs] == [(m, r) for r in (150, 300) for m in ("quick", "slow")]
    assert any("fell behind" in warning for warning in runs[-1]["warnings"])
    assert runs[-1]["latency_ms"]["max"] > 300  # the backlog is waited for


def test_mistakes_are_named(server, refusal, tmp_path):
    (tmp_path / "in.json").write_text('{"data": [{"Z": [1]}]}')
    assert "unknown model 'absent'" in refusal("absent", f"--url={server.http}")
    assert "lacks the input 'X'" in refusal("slow", f"--url={server.http}", f"--input-data={tmp_path}/in.json")
    assert "--shape names 'Z'" in refusal("slow", f"--url={server.http}", "--shape=Z:1")
    assert "--protocol grpc" in refusal("slow", f"--url={server.grpc}")
    assert "start a server" in refusal("slow", f"--url=127.0.0.1:{free_port()}")


def test_keys_and_mutual_tls_are_used(models, perf, refusal, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    key, ports = add_key(tmp_path / "keys.json", "load"), {"http": free_port(), "grpc": free_port()}
    flags = [f"--keys-file={tmp_path}/keys.json", "--model-control-mode=explicit", "--load-model=quick"]
    for each, port in ports.items():
        flags += [f"--{each}-use-ssl-mutual", f"--{each}-root-cert={ca}", f"--{each}-port={port}"]
        flags += [f"--{each}-server-cert={pem}", f"--{each}-server-key={pem}"]
    with serving("serve", models, *flags):
        for each, port in ports.items():
            call = ["quick", f"--protocol={each}", f"--url=127.0.0.1:{port}", f"--ca-file={ca}", f"--cert-file={pem}"]
            assert "--api-key" in refusal(*call)
            [run] = perf(*call, f"--api-key={key}")
            assert (run["failed"], run["requests"] > 0) == (0, True)


def test_a_server_with_no_extensions_is_sent_json(perf):
    bodies = []

    class Bare(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            inputs = [{"name": "X", "datatype": "INT32", "shape": [-1, 2]}]
            self.answer({"/base/v2": {}, "/base/v2/models/m": {"inputs": inputs}}.get(self.path))

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(None if len(bodies) == 5 else {"outputs": []})

        def answer(self, value):
            self.send_response_only(404 if value is None else 200)
            self.send_header("Content-Length", str(len(body := json.dumps(value).encode())))
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Bare) as bare:
        threading.Thread(target=bare.serve_forever, args=[0.01], daemon=True).start()
        [run] = perf("m", f"--url=http://127.0.0.1:{bare.server_port}/base", "--input-data=zero")
        bare.shutdown()
    assert bodies[0] == {"inputs": [{"name": "X", "datatype": "INT32", "shape": [1, 2], "data": [0, 0]}]}
    assert (run["errors"], run["stages"], run["requests"] > 0) == ({"HTTP 404: null": 1}, [], True)
