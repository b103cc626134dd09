"""The process that imports a model.py. It runs in the model's environment, so it must do without protobuf."""

import copy
import json
import sys

from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.tools.check.python_source import CLASS, NO_EXECUTE
from inferbus_workers.tools.check.verdict import Verdict, answer_with


def _examine(spec: ModelSpec) -> Verdict:
    # The model is not started, since that would run its initialize.
    completed = create_backend(spec).complete_config(copy.deepcopy(spec.config))
    return Verdict(json.loads(json.dumps(completed)), failure=NO_EXECUTE if lacks_execute(spec) else None)


def lacks_execute(spec: ModelSpec) -> bool:
    modules = [module for module in list(sys.modules.values()) if getattr(module, "__dict__", {}).get(CLASS)]
    return any(module.__file__ == spec.file and not hasattr(getattr(module, CLASS), "execute") for module in modules)


if __name__ == "__main__":
    answer_with(_examine)
