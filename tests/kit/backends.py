"""Runs a model's backend in the test's own process, which is far quicker than a server."""

import dataclasses

import numpy as np

from inferbus.config.as_json import config_to_json
from inferbus.config.rules import fill_defaults
from inferbus.config.text import parse_config
from inferbus_workers.backends.base import Item
from inferbus_workers.backends.catalog import create_backend
from inferbus_workers.tools.trial import lone_spec


def started(backend, file, text, instances=1):
    """Gives a function that runs a batch: each argument is one request's inputs, and each result its outputs."""
    fill_defaults(written := parse_config(f'name: "m" backend: "{backend}" {text}', "config.pbtxt"))
    config = config_to_json(written)
    model = create_backend(dataclasses.replace(lone_spec(config, file.parent, 1, file), lanes=instances))
    model.start(config)

    def run(*requests, outputs=tuple(each["name"] for each in config["output"])):
        rows = [len(next(iter(inputs.values()))) if config["max_batch_size"] else 1 for inputs in requests]
        items = [Item(inputs, outputs, n, "", None, bool) for inputs, n in zip(requests, rows, strict=True)]
        return [{name: np.asarray(each).tolist() for name, each in found.items()} for found in model.execute(items)]

    return run
