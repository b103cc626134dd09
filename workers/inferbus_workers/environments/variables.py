"""The environment variables of any process that runs a model's code."""

import logging
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from inferbus.system import credentials, logs
from inferbus.transfer.pool import POISON_VARIABLE
from inferbus_workers.backends.base import BACKEND_VARIABLES, ModelSpec
from inferbus_workers.environments.unpack import LIMIT_VARIABLE
from inferbus_workers.repository.addresses import scheme_of

log = logging.getLogger(__name__)

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_NO_CLUSTER = {"INFERBUS_CLUSTER_FILE": os.devnull}  # or a `Client` in a model would find the passwords of `up`
_SETTINGS = ("INFERBUS_", "TRITONCACHE_")  # any of these may hold a password
_PASSED_ON = (*BACKEND_VARIABLES, LIMIT_VARIABLE, POISON_VARIABLE, *logs.VARIABLES)

_given: dict[str, str] = {}
_servers_clouds = set(credentials.CLOUDS)  # whose credentials are the server's, and not its models'


def give_to_models(entries: Sequence[str]) -> None:
    """An entry is NAME=VALUE, or a pattern for the names of this process's own variables."""
    for entry in entries:
        pattern, equals, value = entry.partition("=")
        own = {name: os.environ[name] for name in os.environ if fnmatchcase(name, pattern)}
        _given.update({pattern: value} if equals else own)


def keep_credentials_for(repositories: Sequence[str]) -> None:
    """Models get those of the other clouds, as in Triton. A worker with no repository may read any of the fleet's."""
    _servers_clouds.clear()
    _servers_clouds.update(
        {*map(scheme_of, repositories)} & {*credentials.CLOUDS} if repositories else credentials.CLOUDS
    )
    if withheld := sorted(name for name in os.environ if _is_credential(name) and name not in _given):
        log.info("models do not get %s; name in --model-env any that they need", ", ".join(withheld))


def variables_for(spec: ModelSpec) -> dict[str, str]:
    defaults = dict.fromkeys(_THREAD_VARIABLES, str(spec.threads)) | {"PYTHONUNBUFFERED": "1"} | _NO_TELEMETRY
    if not logs.choices.error_text:
        defaults["TF_CPP_MIN_LOG_LEVEL"] = "2"  # TensorFlow's warning of a failed run quotes the value at fault
    kept = (name for name in os.environ if not _is_credential(name) and not _is_setting(name))
    return defaults | _NO_CLUSTER | {name: os.environ[name] for name in kept} | _given


def _is_setting(name: str) -> bool:
    return name.startswith(_SETTINGS) and name not in _PASSED_ON


def _is_credential(name: str) -> bool:
    if name.startswith(_SETTINGS):
        return False
    opens_a_bucket = bool(credentials.clouds_of(name) & _servers_clouds)
    return opens_a_bucket or credentials.is_held_by(name, os.environ[name], _servers_clouds)
