"""Checks whatever a path holds: a repository, one model with the steps that it needs, or one config."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from inferbus.config.problems import ConfigError, Problem, choose_among
from inferbus.config.rules import is_ensemble
from inferbus.protocol.protos import Message
from inferbus.system.errors import LoadError, SetupError, quoted
from inferbus_workers.repository.ensemble_graph import Step, wiring_problems, written_steps
from inferbus_workers.repository.folders import CONFIG_FILE, find_models, layout_of, pick_versions
from inferbus_workers.tools.check.findings import ConfigFile, Finding
from inferbus_workers.tools.check.versions import check_alone, check_version

MAX_NESTING = 64


def check_path(path: Path) -> list[Finding]:
    """Gives each finding once, by file and line."""
    findings: list[Finding] = []
    if path.is_dir():
        _check_folder(path, findings)
    elif path.exists():
        _check_file(ConfigFile(path, findings))
    else:
        findings.append(Finding("error", str(path), None, "does not exist", "name a repository, a model or a config"))
    return sorted(dict.fromkeys(findings), key=lambda finding: (finding.file, finding.line or 0))


def _check_file(file: ConfigFile) -> None:
    config = check_alone(file)
    if not (is_ensemble(config) and file.tensors_are_known):
        return
    steps = written_steps(config)
    _check_wiring(file, config, steps, {})
    if models := sorted({step.model for step in steps}):
        message = f"the models of the steps, {quoted(models)}, were not checked"
        file.report("warning", [Problem(message, "check the whole repository", ("ensemble_scheduling",))])


def _check_folder(folder: Path, findings: list[Finding]) -> None:
    try:
        if _is_model(folder):
            # The name may be "." or "..", and a link's own name is the model's.
            whole = Path(os.path.abspath(folder))
            _Repository(_siblings(whole.parent) | {whole.name: folder}, findings).versions_of(whole.name)
            return
        models = {name: folder / found.name for name, found in find_models([folder]).items()}
    except (LoadError, SetupError) as error:
        findings.append(Finding("error", str(folder), None, str(error), "make the folder readable"))
        return
    if not models:
        findings.append(Finding("error", str(folder), None, "holds no model", "give each model a folder in it"))
    repository = _Repository(models, findings)
    for name in models:
        repository.versions_of(name)


def _is_model(folder: Path) -> bool:
    layout = layout_of(folder)
    # A repository's models may be named by numbers too, but then those folders hold versions.
    if layout.versions:
        return not all(layout_of(folder / str(number)).versions for number in layout.versions)
    return layout.governing is not None and not any(layout_of(each).versions for each in find_models([folder]).values())


def _siblings(repository: Path) -> dict[str, Path]:
    try:
        return find_models([repository])
    except SetupError:  # so each step is reported as missing
        return {}


class _Repository:
    def __init__(self, folders: Mapping[str, Path], findings: list[Finding]) -> None:
        self._folders = folders
        self._findings = findings
        self._checked: dict[str, dict[int, Message | None]] = {}
        self._underway: list[str] = []

    def versions_of(self, name: str) -> dict[int, Message | None]:
        """Checks a model once. A version's config is None where its tensors are not known."""
        if name not in self._checked:
            self._underway.append(name)
            self._checked[name] = dict(self._check_model(name, self._folders[name]))
            self._underway.pop()
        return self._checked[name]

    def _check_model(self, name: str, folder: Path) -> Iterator[tuple[int, Message | None]]:
        try:
            layout = layout_of(folder)
        except LoadError as error:
            self._findings.append(Finding("error", str(folder), None, str(error), "make the folder readable"))
            return
        governing = self._open(folder, layout.governing)
        try:
            versions = pick_versions(governing.config, layout.versions)
        except ConfigError as error:
            if not (governing.lost("platform") or governing.lost("ensemble_scheduling")):  # an ensemble needs none
                governing.report("error", error.problems)
            versions = layout.versions[-1:] or [1]
        for version in versions:
            file = self._open(folder, layout.config_of(version))
            config, is_complete = check_version(file, name, folder, version)
            if is_ensemble(config) and file.tensors_are_known:
                steps = written_steps(config)
                found = {step: self._find_step(file, step) for step in steps if step.model}
                parts = {step: each for step, each in found.items() if each is not None}
                _check_wiring(file, config, steps, parts)
                if any(part.model_transaction_policy.decoupled for part in parts.values()):
                    config.model_transaction_policy.decoupled = True  # as an ensemble around this one will see it
            yield version, config if is_complete else None

    def _open(self, folder: Path, path: Path | None) -> ConfigFile:
        return ConfigFile(path or folder / CONFIG_FILE, self._findings, exists=path is not None)

    def _find_step(self, file: ConfigFile, step: Step) -> Message | None:
        at = (*step.at, "model_name")
        if step.model not in self._folders:
            others = [name for name in self._folders if name not in self._underway]
            problem = Problem(f"{step} is not in the model repository", choose_among(step.model, others), at)
        elif step.model in self._underway:
            problem = Problem(f"{step} leads back to this ensemble", "remove the step", at)
        elif len(self._underway) >= MAX_NESTING:
            problem = Problem(f"ensembles nest more than {MAX_NESTING} deep", "merge some of them", at)
        elif not (versions := self.versions_of(step.model)):
            return None
        elif step.version is None or step.version in versions:
            return versions[max(versions) if step.version is None else step.version]
        else:
            message = f"{step} asks for version {step.version}, but that model serves {sorted(versions)}"
            problem = Problem(message, "write one of those, or -1 for the highest", (*step.at, "model_version"))
        file.report("error", [problem])
        return None


def _check_wiring(file: ConfigFile, config: Message, steps: list[Step], step_configs: Mapping[Step, Message]) -> None:
    file.report("error", wiring_problems(config, steps, step_configs))
    read = {name for step in steps for name in step.reads}
    for index, tensor in enumerate(config.input):
        if steps and tensor.name not in read:
            message = f"no step reads the input {quoted(tensor.name)}"
            file.report("warning", [Problem(message, "map it to a step, or remove it", ("input", index))])
