"""The process that reads one model's file, for every backend but Python."""

import copy

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.problems import Problem
from inferbus.config.rules import fill_defaults
from inferbus.system.errors import LoadError
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.tools.check.comparison import mismatches, place_in_config, shortened
from inferbus_workers.tools.check.python_child import lacks_execute
from inferbus_workers.tools.check.python_source import NO_EXECUTE
from inferbus_workers.tools.check.verdict import Verdict, answer_with


def _examine(spec: ModelSpec) -> Verdict:
    try:
        backend = create_backend(spec)
        config = config_from_json(backend.complete_config(copy.deepcopy(spec.config)))
        fill_defaults(config)
        completed = config_to_json(config)
        if spec.file.endswith(".py"):  # starting it would run its initialize
            return Verdict(completed, failure=NO_EXECUTE if lacks_execute(spec) else None)
        return Verdict(completed, list(mismatches(backend, completed, spec)))
    except LoadError as error:
        if at := place_in_config(str(error), spec.config):
            return Verdict(mismatches=[Problem.from_error(shortened(error, spec), at, "correct it, or remove it")])
        raise


if __name__ == "__main__":
    answer_with(_examine)
