import shutil
from pathlib import Path

from inferbus.protocol.datatypes import to_config_type
from kit.processes import eventually

MODELS = Path(__file__).with_name("models")


def tensor(side, name, datatype="FP32", dims=(-1,), more=""):
    return f'{side} {{ name: "{name}" data_type: {to_config_type(datatype)} dims: {list(dims)} {more} }}\n'


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def watched(window):
    """The parameters that sample every request for drift."""
    settings = {"": "true", "_percent": 100, "_window": window}
    return "".join(parameter(f"inferbus.drift{key}", value) for key, value in settings.items())


def step(model, inputs, outputs, version=-1):
    maps = [("input_map", inputs), ("output_map", outputs)]
    pairs = "".join(f'{kind} {{ key: "{k}" value: "{v}" }} ' for kind, mapped in maps for k, v in mapped.items())
    return f'step {{ model_name: "{model}" model_version: {version} {pairs}}}\n'


X_TO_Y = tensor("input", "X") + tensor("output", "Y")
BATCHED = f"max_batch_size: 8\n{X_TO_Y}"
IN_PLACE = parameter("inferbus.in_place", "true")  # for a model that shares files with its test
DECOUPLED = "model_transaction_policy { decoupled: true }\n"


def add_model(repository, name, config=None, files=None, versions=(1,)):
    for version in versions:
        (repository / name / str(version)).mkdir(parents=True, exist_ok=True)
        for filename, content in (files or {}).items():
            target = repository / name / str(version) / filename
            if isinstance(content, Path):
                shutil.copyfile(content, target)
            else:
                target.write_bytes(content.encode() if isinstance(content, str) else content)
    if config is not None:
        (repository / name / "config.pbtxt").write_text(config)
    return repository / name


def add_python(repository, name, source="puppet", config=BATCHED, versions=(1,)):
    """`source` names a file in kit/models. It may import the puppet."""
    files = {"model.py": MODELS / f"{source}.py", "puppet.py": MODELS / "puppet.py"}
    return add_model(repository, name, f'backend: "python"\n{config}', files, versions)


def add_ensemble(repository, name, *steps, config=BATCHED):
    return add_model(repository, name, f'platform: "ensemble"\n{config}ensemble_scheduling {{\n{"".join(steps)}}}\n')


class Gate:
    """Holds a request inside the puppet model, so that a test need not race it."""

    def __init__(self, path):
        self._path = path
        self.parameters = {"gate": str(path)}

    def wait_until(self, event):
        eventually(self._path.with_suffix(f".{event}").exists)

    def open(self):
        self._path.touch()
