"""Checks one config: by itself, or with the files of a version that it describes."""

import copy
from pathlib import Path

from inferbus.config.as_json import config_from_json, config_to_json
from inferbus.config.problems import Problem
from inferbus.config.rules import config_problems, fill_defaults, is_ensemble
from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError
from inferbus_workers.backends.catalog import fill_backend, missing_runtime, model_file
from inferbus_workers.loading.unsupported import unsupported
from inferbus_workers.repository.folders import name_problems
from inferbus_workers.tools.check import settings
from inferbus_workers.tools.check.data_files import data_file_problems, missing_labels
from inferbus_workers.tools.check.findings import ConfigFile, Severity
from inferbus_workers.tools.check.probe import probe
from inferbus_workers.tools.check.python_source import source_problems
from inferbus_workers.tools.check.verdict import Verdict
from inferbus_workers.tools.trial import lone_spec


def check_alone(file: ConfigFile) -> Message:
    """The file may be meant for another server or machine, so what this one lacks is only a warning."""
    config = copy.deepcopy(file.config)
    if not config.ListFields() and file.tensors_are_known:
        message = "sets nothing, so everything must come from the model's file"
        file.report("warning", [Problem(message, "if that is not meant, save it again")])
    if config.backend or config.platform or is_ensemble(config):
        _choose_backend(file, config, file.path.parent, "error" if is_ensemble(config) else "warning")
    fill_defaults(config)
    file.report("warning", unsupported(config))
    _apply_rules(file, config, is_complete=is_ensemble(config))
    return config


def check_version(file: ConfigFile, name: str, folder: Path, version: int) -> tuple[Message, bool]:
    """Gives the config, and whether it is complete enough for an ensemble to be held against it."""
    config = copy.deepcopy(file.config)
    file.report("error", name_problems(config, name))
    config.name = name
    # A model that has no version folder has been told so.
    has_files = (folder / str(version)).is_dir()
    has_backend = (has_files or is_ensemble(config)) and _choose_backend(file, config, folder / str(version), "error")
    fill_defaults(config)
    file.report("error", unsupported(config))
    file.report("error", data_file_problems(config, folder))
    file.report("warning", missing_labels(config, folder))
    file.report("warning", settings.missing_gpus(config))
    verdict = _read_file(file, config, folder, version) if has_backend and not is_ensemble(config) else Verdict()
    if file.tensors_are_known:
        file.report("error", verdict.mismatches)
    if verdict.completed is not None and file.tensors_are_known:
        config = config_from_json(verdict.completed)
        # A tensor that the file lacks could not be completed from it, and one report of that is enough.
        refused = {problem.at[:2] for problem in verdict.mismatches}
        _apply_rules(file, config, is_complete=True, reported=frozenset(refused))
        return config, True
    _apply_rules(file, config, is_complete=is_ensemble(config))
    written_in_full = config.input and config.output and not any(p.completable for p in config_problems(config))
    return config, bool(written_in_full and file.tensors_are_known)


def _choose_backend(file: ConfigFile, config: Message, version_folder: Path, severity: Severity) -> bool:
    at = ("backend",) if config.backend else ("platform",)
    try:
        fill_backend(config, version_folder)
    except LoadError as error:
        file.report(severity, [Problem.from_error(error, at, "name a backend that there is")])
        return False
    return True


def _apply_rules(
    file: ConfigFile, config: Message, is_complete: bool, reported: frozenset[object] = frozenset()
) -> None:
    if not file.lost("max_batch_size"):  # which most rules depend on
        for problem in config_problems(config):
            if not (problem.completable and problem.at[:2] in reported):
                file.report("warning" if problem.completable and not is_complete else "error", [problem])
    file.report("warning", settings.without_effect(config))
    # Completing a config may add tensors, a batch size and dynamic_batching.
    if (
        (is_complete or (config.input and config.output))
        and file.tensors_are_known
        and not file.lost("dynamic_batching")
    ):
        file.report("error", settings.padding_problems(config))
        file.report("warning", settings.batching_obstacles(config))


def _read_file(file: ConfigFile, config: Message, folder: Path, version: int) -> Verdict:
    if all(group.passive for group in config.instance_group):
        message = "every instance_group is passive, so nothing would answer"
        file.report("error", [Problem(message, "remove passive from one", ("instance_group",))])
    try:
        path = model_file(config, folder / str(version))
    except LoadError as error:
        message, _, fix = str(error).rpartition(". ")
        file.report("error", [Problem(message or fix, fix, ("default_model_filename",))])
        return Verdict()
    if config.backend == "tensorrt":
        message = "was not read, since only the GPU that a plan was built for can read it"
        file.report("warning", [Problem(message, "load it there with inferbus serve")], path)
        return Verdict()
    if missing := missing_runtime(config.backend):
        file.report("warning", [Problem.from_error(f"was not read, since {missing}", (), "install it")], path)
        return Verdict()
    has_own_python = config.backend == "python" and "EXECUTION_ENV_PATH" in config.parameters  # with its own syntax
    if path.suffix == ".py" and not has_own_python and (problems := list(source_problems(path))):
        file.report("error", problems, path)
        return Verdict()
    verdict = probe(lone_spec(config_to_json(config), folder, version, path))
    file.report("error", filter(None, [verdict.failure]), path)
    file.report("warning", filter(None, [verdict.missing_package]), path)
    return verdict
