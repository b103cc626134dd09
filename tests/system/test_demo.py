import re
import sys

import pytest

from inferbus.system.errors import LoadError, SetupError
from inferbus_cli.commands.demo.repository import build_pretrained
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import create_backend
from kit.processes import free_port, inferbus


def ranking(printed):
    return [(float(score), text) for score, text in re.findall(r"^ +(-?\d\.\d\d)  (.*)$", printed, re.MULTILINE)]


@pytest.mark.timeout(600)
def test_the_pretrained_model_knows_meaning_from_spelling(tmp_path):
    result = inferbus("demo", "Stocks dropped on weak profits.", XDG_CACHE_HOME=str(tmp_path))
    if "Offline" in result.stdout:
        pytest.skip("Hugging Face cannot be reached")
    (best, text), (second, _), *_ = ranking(result.stdout)
    assert text.startswith("Shares fell") and best > 0.5 > second


def test_offline_it_says_so_and_answers_from_the_toy(tmp_path):
    nowhere = {
        "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    result = inferbus("demo", "A cat is sleeping in the sun.", XDG_CACHE_HOME=str(tmp_path), **nowhere)
    assert "Offline" in result.stdout and "toy" in result.stdout
    assert ranking(result.stdout)[0] == (1.0, "A cat is sleeping in the sun.")


def test_a_missing_runtime_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SetupError, match=r"pip install 'inferbus\[onnx\]'"):
        build_pretrained()
    with pytest.raises(LoadError, match=r"pip install 'inferbus\[onnx\]'"):
        create_backend(ModelSpec("m", 1, "", "", {"backend": "onnxruntime"}, "m_0", "CPU", 1, 1, 1))
