import os

import pytest

from kit.repository import BATCHED, add_model
from kit.server import floats, serving

SCALER = """
from pathlib import Path

from inferbus_workers.backends.api import Joiner, LoadError


class Scaler:
    def __init__(self, spec):
        file = Path(spec.file)
        self.factor = float((file / "factor.txt" if file.is_dir() else file).read_text())
        if not self.factor:
            raise LoadError(f"{spec.file}: the factor is 0")

    def complete_config(self, config):
        return config

    def start(self, config):
        self.joiner = Joiner(config)

    def execute(self, batch):
        return self.joiner.execute(batch, lambda inputs, wanted: {"Y": inputs["X"] * self.factor})

    def stop(self):
        pass
"""
NOTES_WHO_IMPORTS_IT = "import os\nopen(f'{__path__[0]}/{os.getpid()}.imported', 'w').close()\n"
MANIFEST = "inferbus-backends.toml"
BROKEN = {
    "raises": "importing it raised ModuleNotFoundError: No module named 'its_runtime'. Repair or reinstall raises 1.0",
    "exits": "exited",
    "absent": "there is no module 'absent'",
    "hollow": "lacks the methods ['complete_config', 'start', 'execute', 'stop']",
    "garbled": f"garbled/{MANIFEST}: Object contains unknown field `threads`",
    "twin": "is provided by one 1.0 and other 1.0; uninstall all but one",
}


def install(site, name, backends, files=None):
    (info := site / f"{name}-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = "".join(f"{backend} = {target}\n" for backend, target in backends.items())
    (info / "entry_points.txt").write_text(f"[inferbus.backends]\n{lines}")
    for filename, text in (files or {}).items():
        (site / name).mkdir(exist_ok=True)
        (site / name / filename).write_text(text)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    files = {"__init__.py": NOTES_WHO_IMPORTS_IT, "backend.py": SCALER}
    manifest = '[scaler]\nfile = "factor.txt"\nthreaded = true\n'
    install(site, "scaler", {"scaler": "scaler.backend:Scaler"}, files | {MANIFEST: manifest})
    install(site, "plain", {"fil": "plain.backend:Scaler", "python": "plain.backend:Scaler"}, files)
    install(site, "raises", {"raises": "raises:Backend"}, {"__init__.py": "import its_runtime"})
    install(site, "exits", {"exits": "exits:Backend"}, {"__init__.py": "import os\nos._exit(3)"})
    install(site, "absent", {"absent": "absent.backend:Backend"})
    install(site, "hollow", {"hollow": "hollow:create"}, {"__init__.py": "def create(spec): return object()"})
    install(site, "garbled", {"garbled": "garbled.backend:Scaler"}, files | {MANIFEST: "[garbled]\nthreads = 2"})
    for name in ("one", "other"):
        install(site, name, {"twin": "scaler.backend:Scaler"})
    return site


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    repository = tmp_path_factory.mktemp("plugins") / "models"
    twice = f"instance_group {{ count: 2 }} {BATCHED}"
    add_model(repository, "threads", f'backend: "scaler" {twice}', {"factor.txt": "2"})
    add_model(repository, "processes", f'backend: "fil" {twice}', {"factor.txt": "3"})
    add_model(repository, "zero", f'backend: "scaler" {BATCHED}', {"factor.txt": "0"})
    add_model(repository, "shadowed", f'backend: "python" {BATCHED}', {"factor.txt": "2"})
    add_model(repository, "misspelt", f'backend: "scalar" {BATCHED}')
    for name in BROKEN:
        add_model(repository, name, f'backend: "{name}" {BATCHED}')
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    with serving("serve", repository, "--exit-on-error=false", PYTHONPATH=path) as running:
        yield running


def reason_of(server, model):
    (reason,) = (row["reason"] for row in server.post("/v2/repository/index").json if row["name"] == model)
    return reason


def test_a_plugin_serves_its_models(server, protocol):
    assert server.infer("threads", {"X": floats([1, 2])}, protocol)["Y"].tolist() == [[2, 4]]


def test_a_plugin_needs_no_manifest_and_may_supply_a_backend_that_we_lack(server):
    assert server.infer("processes", {"X": floats([1, 2])})["Y"].tolist() == [[3, 6]]


def test_the_manifest_says_whether_instances_share_a_process(server):
    counts = [
        len(server.descendants(name)) for name in ("threads_0_0", "threads_0_1", "processes_0_0", "processes_0_1")
    ]
    assert counts == [1, 0, 1, 1]


def test_only_instance_processes_import_a_plugin(server, site):
    instances = {process.pid for name in ("processes_0_0", "processes_0_1") for process in server.descendants(name)}
    assert {int(path.stem) for path in site.glob("plain/*.imported")} == instances != set()


def test_a_plugin_cannot_replace_a_backend_that_is_built_in(server):
    assert "model.py is missing" in reason_of(server, "shadowed")


def test_a_plugin_gives_its_own_reasons_and_its_name_is_suggested(server):
    assert "zero/1/factor.txt: the factor is 0" in reason_of(server, "zero")
    assert 'did you mean backend: "scaler"?' in reason_of(server, "misspelt")


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plugin_fails_only_its_own_models_and_says_why(server, name):
    assert BROKEN[name] in reason_of(server, name)
