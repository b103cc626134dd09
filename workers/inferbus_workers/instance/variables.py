"""The environment variables of any process that runs a model's code."""

import os

from inferbus_workers.backends.base import DEFAULT_MAX_BATCH_VARIABLE, ModelSpec
from inferbus_workers.environments.unpack import LIMIT_VARIABLE

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_SETTINGS = ("INFERBUS_", "TRITONCACHE_")  # any of these may hold a password
_PASSED_ON = (DEFAULT_MAX_BATCH_VARIABLE, LIMIT_VARIABLE, "INFERBUS_LOG_SETTINGS", "INFERBUS_CLUSTER_FILE")


def variables_for(spec: ModelSpec) -> dict[str, str]:
    defaults = dict.fromkeys(_THREAD_VARIABLES, str(spec.threads)) | {"PYTHONUNBUFFERED": "1"} | _NO_TELEMETRY
    kept = (name for name in os.environ if name in _PASSED_ON or not name.startswith(_SETTINGS))
    return defaults | {name: os.environ[name] for name in kept}
