"""An instance's process: what it is given, what ends it, and what ends with it."""

from kit.repository import BATCHED, add_model, add_python, parameter
from kit.server import serving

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
