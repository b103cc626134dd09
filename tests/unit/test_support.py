import pytest
from google.protobuf import text_format

from inferbus.errors import LoadError
from inferbus.protos import model_config_pb2
from inferbus_workers.support import ignored_fields, refuse_unsupported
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
