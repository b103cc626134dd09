import contextlib
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.rules import check_config
from inferbus.config.text import config_text, parse_config, read_labels, read_text
from inferbus.system.errors import LoadError, SetupError
from inferbus_workers.repository.folders import find_models, read_model
from kit.repository import BATCHED, add_model, add_python, parameter, tensor

TIDY = f'name: "é"  # a comment, with ]\nbackend: "python"\n{BATCHED}{parameter("list", "[1,]")}'
SAVED = {
    "crlf": TIDY.replace("\n", "\r\n").encode(),
    "cr": TIDY.replace("\n", "\r").encode(),
    "bom": TIDY.encode("utf-8-sig"),
    "utf-16": TIDY.encode("utf-16"),
    "utf-16, high byte first": f"\ufeff{TIDY}".encode("utf-16-be"),
    "utf-32": TIDY.encode("utf-32"),
    "trailing commas": TIDY.replace("[-1]", "[-1, # last\n]").encode(),
    "pasted spaces": TIDY.replace(": ", ":\xa0").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "config.pbtxt").write_bytes(SAVED[form])
    config = parse_config(read_text(tmp_path / "config.pbtxt"), "config.pbtxt")
    assert config == parse_config(TIDY, "tidy")
    assert (config.name, config.parameters["list"].string_value) == ("é", "[1,]")


def test_labels_keep_their_places(tmp_path):
    (tmp_path / "labels.txt").write_bytes("cat\r\n\r\nsea lion\r\n".encode("utf-8-sig"))
    assert read_labels(tmp_path / "labels.txt") == ["cat", "", "sea lion"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("cat\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("cat\nщи\n".encode("cp1251"), "line 2 is not UTF-8"),
        (b"\xef\xbb\xbfa\nb\n\xe9", "line 3 is not UTF-8"),
        ("cat\ndog".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        ("cat\n".encode("utf-16-le"), "no byte order mark"),
        ("щи\n".encode("utf-16-be"), "no byte order mark"),
        ("一\n".encode("utf-16-le"), "no byte order mark"),
    ],
)
def test_an_encoding_is_never_guessed(tmp_path, content, cause):
    (tmp_path / "labels.txt").write_bytes(content)
    with pytest.raises(LoadError, match=f"labels.txt: .*{cause}.*; save it as UTF-8"):
        read_labels(tmp_path / "labels.txt")


def test_a_mistake_is_reported_with_its_file_and_line():
    with pytest.raises(LoadError, match=r"^a/config\.pbtxt:2:\d+: .*max_batch"):
        parse_config('name: "a"\nmax_batch: 4\n', "a/config.pbtxt")


@given(st.lists(st.sampled_from([*re.split(r"(\W)", TIDY), "'", "\\", "1e999", "\0"]) | st.text(max_size=3)))
def test_any_text_is_a_config_or_a_load_error(pieces):
    with contextlib.suppress(LoadError):
        config = parse_config("".join(pieces), "config.pbtxt")
        assert config_from_json(config_to_json(config)) == config


def test_json_has_defaults_and_plain_numbers():
    fields = config_to_json(parse_config(BATCHED + "dynamic_batching { max_queue_delay_microseconds: 7 }", ""))
    assert fields["dynamic_batching"]["max_queue_delay_microseconds"] == 7
    assert (fields["input"][0]["dims"], fields["input"][0]["optional"]) == ([-1], False)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("max_batch_size: -1", "max_batch_size is -1"),
        (tensor("input", "X") * 2, "'X' is declared 2 times"),
        ('input { name: "X" dims: 1 }', "no data_type"),
        (tensor("input", "X", dims=[]), "no dims"),
        (tensor("input", "X", dims=[0]), r"dims \[0\]"),
        (tensor("input", "X", dims=[4], more="reshape { shape: [3] }"), "reshape"),
        (BATCHED + "dynamic_batching { preferred_batch_size: 9 }", "preferred_batch_size 9"),
        ("instance_group { count: 5000 }", "5000 instances"),
    ],
)
def test_a_config_that_breaks_a_rule_is_told_which(config, words):
    with pytest.raises(LoadError, match=words):
        check_config(parse_config(config, ""))


@pytest.mark.parametrize(
    ("policy", "versions"),
    [("", [10]), ("all {}", [1, 2, 10]), ("latest { num_versions: 2 }", [2, 10]), ("specific { versions: [1] }", [1])],
)
def test_the_version_policy_picks_among_numbered_folders(repository, policy, versions):
    folder = add_python(repository, "m", config=f"version_policy {{ {policy} }}", versions=(1, 2, 10, "007", "old"))
    assert [source.version for source in read_model("m", folder)] == versions


@pytest.mark.parametrize(
    ("filename", "backend"), [("model.py", "python"), ("Model.ONNX", "onnxruntime"), ("model.pt2", "pytorch")]
)
def test_the_backend_is_known_from_the_file(repository, filename, backend):
    assert read_model("m", add_model(repository, "m", files={filename: ""}))[0].config.backend == backend


def test_stray_folders_are_not_models(repository):
    for name in ("m", ".git", "__pycache__", "__MACOSX"):
        add_model(repository, name)
    assert list(find_models([repository])) == ["m"]


def test_a_model_given_for_a_repository_is_pointed_out(repository):
    with pytest.raises(SetupError, match="the folder that holds it"):
        find_models([add_python(repository, "m")])


def test_a_steps_version_zero_is_told_from_none_in_text_and_in_json():
    def versions(config):
        return [step.model_version for step in config.ensemble_scheduling.step]

    text = 'ensemble_scheduling { step [{ model_name: "a" }, { model_version: 0 }] step { model_version: 2 } step {} }'
    config = parse_config(text, "config.pbtxt")
    fields = {"ensembleScheduling": {"step": [{"model_name": "a"}, {"modelVersion": "0"}, {"model_version": 2}, {}]}}
    assert versions(config) == versions(config_from_json(fields)) == [-1, 0, 2, -1]
    assert parse_config(config_text(config), "printed") == config == config_from_json(config_to_json(config))


def test_only_a_comment_may_hold_bytes_that_are_not_utf_8(tmp_path):
    (path := tmp_path / "config.pbtxt").write_bytes('name: "a#b" # café\n'.encode("cp1252"))
    assert parse_config(read_text(path), "config").name == "a#b"
    path.write_bytes('# café\nname: "#café"'.encode("cp1252"))
    with pytest.raises(LoadError, match="line 2 is not UTF-8"):
        read_text(path)
