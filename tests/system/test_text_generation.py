"""The text generation example, with its real language model."""

import http.client
import json
import runpy
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import huggingface_hub as hub
import pytest

from inferbus.config.text import parse_config, read_text
from kit.processes import PATIENCE_S, eventually
from kit.server import Server

EXAMPLE = Path(__file__).parents[2] / "examples" / "text_generation"
QUESTION = "What is the capital of France?"
LONG_TASK, LONG_TOKENS = "Write a long story about a lighthouse.", 64  # the story goes on well past that

pytestmark = pytest.mark.timeout(600)  # the first run downloads the model


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = parse_config(read_text(EXAMPLE / "models/chat/config.pbtxt"), "config.pbtxt")
    checkpoint = config.parameters["checkpoint"].string_value
    try:
        if not isinstance(hub.try_to_load_from_cache(checkpoint, "model.safetensors"), str):
            # Asked once: a download would keep trying for half a minute before it gave up.
            hub.get_hf_file_metadata(hub.hf_hub_url(checkpoint, "model.safetensors"), timeout=30)
        hub.snapshot_download(checkpoint, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    except Exception as error:  # the library passes on the errors of whichever HTTP client it has
        pytest.skip(f"{checkpoint} cannot be downloaded from Hugging Face: {type(error).__name__}")
    # One core, because threads that wait for each other crawl on a busy machine.
    flags = f"--model-repository={EXAMPLE / 'models'}", "--cores=1"
    with Server("serve", tmp_path_factory.mktemp("chat"), *flags) as server:
        yield server


def over_grpc(server, prompt, max_tokens):
    return runpy.run_path(str(EXAMPLE / "client.py"))["stream"](server.grpc, prompt, max_tokens)


def over_http(server, prompt, max_tokens):
    with closing(http.client.HTTPConnection(server.http, timeout=PATIENCE_S)) as connection:
        body = json.dumps({"text_input": prompt, "max_tokens": max_tokens})
        connection.request("POST", "/v2/models/chat/generate_stream", body)
        with connection.getresponse() as events:
            yield from (json.loads(line[5:])["text_output"] for line in events if line.startswith(b"data:"))


@pytest.fixture
def stream(protocol):
    return {"grpc": over_grpc, "http": over_http}[protocol]


def test_the_answer_comes_a_token_at_a_time(server, stream):
    pieces = list(stream(server, QUESTION, 8))
    assert len(pieces) > 3 and "Paris" in "".join(pieces)


def test_it_stops_generating_when_its_client_leaves(server, stream):
    def cancelled():
        return server.metric("nv_inference_request_failure", model="chat", reason="CANCELED")

    cancelled_before, tokens_before = cancelled(), server.metric("chat_tokens_total")
    with closing(stream(server, LONG_TASK, LONG_TOKENS)) as pieces:
        assert next(pieces) and next(pieces)
    eventually(lambda: cancelled() > cancelled_before)  # counted once the model has let go of the request
    assert server.metric("chat_tokens_total") - tokens_before < LONG_TOKENS / 2


def test_the_client_prints_the_answer(server):
    command = [sys.executable, EXAMPLE / "client.py", QUESTION, f"--url={server.grpc}", "--max-tokens=8"]
    assert "Paris" in subprocess.run(command, capture_output=True, text=True, check=True, timeout=PATIENCE_S).stdout


@pytest.mark.parametrize("max_tokens", [0, 1_000_000])
def test_a_length_that_the_model_cannot_give_is_refused(server, max_tokens):
    answer = server.post("/v2/models/chat/generate_stream", {"text_input": QUESTION, "max_tokens": max_tokens})
    assert answer.status == 400 and "max_tokens" in answer.json["error"]
