"""What makes a model another one, to a batch that resumes."""

from inferbus.config.text import parse_config
from inferbus_workers.loading.fingerprint import fingerprint_of
from inferbus_workers.repository import files_of
from kit.repository import parameter


def fingerprint(folder, weights=bytes(2**20), config=""):
    (folder / "1").mkdir(parents=True, exist_ok=True)
    (folder / "1/model.onnx").write_bytes(weights)
    (folder / "config.pbtxt").write_text(config)
    return fingerprint_of(folder, files_of(folder, 1), parse_config(config, "config.pbtxt"))


def test_a_copy_that_is_only_tuned_is_the_same_model(tmp_path):
    tuning = "instance_group { count: 4 }" + parameter("inferbus.background.batch_ms", 10)
    assert fingerprint(tmp_path / "here") == fingerprint(tmp_path / "there", config=tuning)


def test_other_weights_of_the_same_size_or_other_parameters_make_another_model(tmp_path):
    retrained_head = bytes(2**20 - 2**16) + b"\1" * 2**16
    others = fingerprint(tmp_path, retrained_head), fingerprint(tmp_path, config=parameter("threshold", 1))
    assert len({fingerprint(tmp_path), *others}) == 3
