import pytest
from google.protobuf import text_format

from inferbus.config.as_json import config_to_json
from inferbus.config.parameters import whole_number
from inferbus.protocol.protos import model_config_pb2
from inferbus.registry.drift import is_watched
from inferbus.system.errors import LoadError
from inferbus_workers.loading.unsupported import ignored_fields, refuse_unsupported, unsupported
from inferbus_workers.parameters.drift import read_drift_policy
from inferbus_workers.parameters.safety import runs_at_most_once
from kit.repository import parameter

PYTHON, ENSEMBLE = 'backend: "python" ', 'platform: "ensemble" ensemble_scheduling {} '


def config(text):
    return text_format.Parse(text, model_config_pb2.ModelConfig())


@pytest.mark.parametrize("key", ["inferbus.at_most_once_only", "inferbus.hang_timeout_secs.execute"])
def test_a_parameter_that_only_begins_like_one_of_ours_fails_the_load(key):
    with pytest.raises(LoadError, match="is not known"):
        refuse_unsupported(config(parameter(key, 1)))


@pytest.mark.parametrize(
    ("key", "belongs", "stray"),
    [
        ("inferbus.run_if.0", ENSEMBLE, PYTHON),
        ("inferbus.pad", PYTHON, ENSEMBLE),
        ("inferbus.hang_timeout_secs", PYTHON, ENSEMBLE),
    ],
)
def test_a_parameter_on_the_wrong_kind_of_model_is_reported(key, belongs, stray):
    found = [list(ignored_fields(config(kind + parameter(key, 1)))) for kind in (belongs, stray)]
    assert found == [[], [f"parameters.{key}"]]


@pytest.mark.parametrize(("text", "on"), [("true", True), (" ON ", True), ("1", True), ("False", False), ("0", False)])
def test_every_switch_takes_the_same_words_and_the_gateway_agrees(text, on):
    written = config(parameter("inferbus.at_most_once", text) + parameter("inferbus.drift", text))
    assert runs_at_most_once(written) is bool(read_drift_policy(written)) is is_watched(config_to_json(written)) is on


@pytest.mark.parametrize("text", ["", "soon", "-1", "nan", "inf", "1e999", pytest.param("9" * 5000, id="long")])
@pytest.mark.parametrize("name", ["hang_timeout_secs", "replicas", "gpu_memory_bytes", "background.batch_ms"])
def test_a_parameter_that_is_no_usable_number_is_named_in_the_refusal(name, text):
    with pytest.raises(LoadError, match=f"parameter inferbus.{name} is .*; expected"):
        refuse_unsupported(config(parameter(f"inferbus.{name}", text)))


@pytest.mark.parametrize(("text", "value"), [("4e9", 4 * 10**9), ("18446744073709551615", 2**64 - 1)])
def test_a_whole_number_is_read_exactly(text, value):
    assert whole_number()(text) == value


def test_each_refusal_has_its_place_and_sound_parameters_beside_it_have_none():
    given = {"drift": "true", "drift_percent": 5, "replicas": 0, "load": "late", "process_group": "g"}
    written = PYTHON + 'runtime: "x" ' + "".join(parameter(f"inferbus.{key}", value) for key, value in given.items())
    places = [problem.at[-1] for problem in unsupported(config(written))]
    assert places == ["runtime", "inferbus.replicas", "inferbus.load", "inferbus.process_group"]
