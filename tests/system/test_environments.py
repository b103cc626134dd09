"""Python models with environments of their own. pip is given local files only."""

import io
import json
import os
import shutil
import signal
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

from kit.processes import eventually, inferbus, is_running
from kit.repository import add_model, parameter, tensor
from kit.server import floats, serving

CONFIG = 'backend: "python"\n' + tensor("input", "X") + tensor("output", "Y", "BYTES")
REPORTER = """
import importlib, json, os, sys
import numpy as np
import triton_python_backend_utils as pb_utils

def version(name):
    try:
        return importlib.import_module(name).__version__
    except ImportError:
        return None

class TritonPythonModel:
    def execute(self, requests):
        facts = {name: version(name) for name in ("tiny", "psutil", "numpy", "helper")}
        facts |= {"prefix": sys.prefix, "numpy_file": np.__file__, "variables": dict(os.environ)}
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.array([json.dumps(facts)], object))])]
"""
CALLER = """
import triton_python_backend_utils as pb_utils
import tiny

class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "X", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": tiny.OUTPUT, "data_type": "TYPE_STRING", "dims": [-1]})
        return config

    def execute(self, requests):
        call = pb_utils.InferenceRequest(model_name="plain", inputs=requests[0].inputs(), requested_output_names=["Y"])
        return [pb_utils.InferenceResponse([pb_utils.Tensor(tiny.OUTPUT, call.exec().output_tensors()[0].as_numpy())])]
"""
# A build that starts a program, and goes on only once the gate is open.
HELD_BACKEND = """
import os, shutil, subprocess

def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    if not os.path.exists({gate!r}):
        subprocess.run(["tail", "-f", "/dev/null", "pyproject.toml"])
    return os.path.basename(shutil.copy({wheel!r}, wheel_directory))
"""
REQUEST = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [1], "data": [1]}]}
BUILDING = "building an environment"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("INFERBUS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "environments"


def make_wheel(folder, version, name="tiny", source=None):
    folder.mkdir(exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", source or f"__version__ = '{version}'")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def make_venv(folder, **sources):
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for name, source in sources.items():
        (packages / f"{name}.py").write_text(source)
    return packages


def make_tar(path, *entries):
    """Each entry is a name, a type, and the content or the link's target."""
    with tarfile.open(path, "w:gz") as tar:
        for name, kind, value in entries:
            member, content = tarfile.TarInfo(name), value.encode() if kind == tarfile.REGTYPE else b""
            member.type, member.size, member.mode = kind, len(content), 0o755
            member.linkname = "" if content else value
            tar.addfile(member, io.BytesIO(content))


def add_reporter(repository, name, requirements=None, environment=None, instances=1):
    config = CONFIG + f"instance_group {{ count: {instances} kind: KIND_CPU }}\n"
    config += parameter("EXECUTION_ENV_PATH", environment) if environment else ""
    files = {} if requirements is None else {"requirements.txt": requirements}
    return add_model(repository, name, config, {"model.py": REPORTER} | files)


def facts(server, model):
    return json.loads(server.infer(model, {"X": floats(1)})["Y"][0])


def reasons(repository, **variables):
    with serving("serve", repository, "--exit-on-error=false", **variables) as server:
        return {row["name"]: row.get("reason", "") for row in server.post("/v2/repository/index").json}


def end_during_build(server, ending):
    try:
        eventually(lambda: server.descendants("tail"))
        children = server.descendants()
        server.child.send_signal(ending)
        eventually(lambda: server.child.poll() is not None and not any(map(is_running, children)))
    finally:
        server.stop()


def test_models_get_their_own_versions_of_a_package_and_servers_share_each_build(repository, tmp_path):
    for version in ("1.0", "2.0"):
        make_wheel(tmp_path / "wheels", version)
    windows = f"--find-links {tmp_path}/wheels\r\ntiny==1.0  # pinned\r\n".encode("utf-16")
    old = add_reporter(repository, "old", windows, instances=2)
    (old / "requirements.txt").write_text("the-version-folder-comes-first")
    new = add_reporter(repository, "new")
    (new / "requirements.txt").write_text("-r more.txt\n", "utf-8-sig")
    (new / "more.txt").write_text("-f ../../wheels\ntiny==2.0\n")
    add_reporter(repository, "plain")
    starting = [serving("serve", repository) for _ in range(2)]
    with starting[0] as first, starting[1] as second:
        for server in (first, second):
            assert [facts(server, name)["tiny"] for name in ("old", "new", "plain")] == ["1.0", "2.0", None]
        assert facts(first, "old")["psutil"]
        assert (first.log + second.log).count(BUILDING) == 2


def test_a_requirement_hides_the_servers_version_and_a_changed_wheel_is_installed_again(repository):
    model = add_reporter(repository, "model", "./psutil-0.1-py3-none-any.whl")
    for content in ("first", "second"):
        make_wheel(model / "1", "0.1", "psutil", f"__version__ = '{content}'")
        with serving("serve", repository) as server:
            assert facts(server, "model")["psutil"] == content


def test_requirements_that_are_met_need_no_index_and_no_cache(repository, cache):
    add_reporter(repository, "met", f"numpy=={np.__version__}\nPsutil>=1\nabsent; sys_platform == 'win32'\n")
    add_reporter(repository, "empty", "# nothing yet\n")
    with serving("serve", repository) as server:
        assert facts(server, "met")["prefix"] == facts(server, "empty")["prefix"] == sys.prefix
    assert not cache.exists()


def test_requirements_that_cannot_be_installed_say_why_and_are_not_cached(repository, tmp_path, cache):
    add_reporter(repository, "absent", "tiny==9")
    add_reporter(repository, "circular", "-r requirements.txt")
    add_reporter(repository, "unmarked", "tiny==1.0".encode("utf-16-le"))
    add_reporter(repository, "harmful", str(make_wheel(tmp_path, "0.1", "msgspec", "raise ImportError('too old')")))
    found = reasons(repository)
    assert "absent/1/requirements.txt" in found["absent"]
    assert "No matching distribution found for tiny==9" in found["absent"]
    assert "includes itself" in found["circular"]
    assert "save it as UTF-8" in found["unmarked"]
    assert "msgspec>=" in found["harmful"] and "ImportError: too old" in found["harmful"]
    assert not list(cache.glob("venv-*/"))


def test_a_cache_that_cannot_be_written_names_its_variable(repository, tmp_path):
    add_reporter(repository, "model", str(wheel := make_wheel(tmp_path, "1.0")))
    assert "set INFERBUS_CACHE_DIR" in reasons(repository, INFERBUS_CACHE_DIR=str(wheel))["model"]


def test_a_build_ends_with_its_server_and_the_next_one_starts_afresh(repository, tmp_path):
    (project := add_reporter(repository, "model", "./project") / "1" / "project").mkdir()
    (project / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="held"\nbackend-path=["."]')
    gate, wheel = tmp_path / "gate", make_wheel(tmp_path, "1.0")
    (project / "held.py").write_text(HELD_BACKEND.format(gate=str(gate), wheel=str(wheel)))
    for ending in (signal.SIGTERM, signal.SIGKILL):
        end_during_build(serving("serve", repository), ending)
    gate.touch()
    with serving("serve", repository) as server:
        assert facts(server, "model")["tiny"] == "1.0"


def test_an_archive_is_unpacked_once_and_sees_only_its_own_packages(repository, tmp_path, cache):
    make_venv(tmp_path / "env", tiny="__version__ = 'packed'")
    archive = shutil.make_archive(tmp_path / "env", "gztar", tmp_path, "env")
    shutil.rmtree(tmp_path / "env")
    for name in ("one", "two"):
        shutil.copy(archive, add_reporter(repository, name, "ignored", "$$TRITON_MODEL_DIRECTORY/env.tar.gz"))
    for unpackings in (1, 0):
        with serving("serve", repository) as server:
            found = facts(server, "two")
            assert (found["tiny"], found["psutil"], found["numpy"]) == ("packed", None, np.__version__)
            assert Path(found["prefix"]).is_relative_to(cache)
            assert found["variables"]["PATH"].startswith(f"{found['prefix']}/bin:")
            assert found["variables"]["LD_LIBRARY_PATH"].startswith(f"{found['prefix']}/lib")
            assert server.log.count("unpacking") == unpackings


def test_a_folder_keeps_its_own_numpy_and_is_not_written_to(repository, tmp_path):
    packages = make_venv(environment := tmp_path / "env", tiny="__version__ = 'own'")
    (packages / "numpy").symlink_to(Path(np.__file__).parent)
    (tmp_path / "helper.py").write_text("__version__ = 'shared'")
    add_reporter(repository, "model", environment=environment)
    before = set(environment.rglob("*"))
    search = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")]), str(Path(np.__file__).parents[1])]
    with serving("serve", repository, PYTHONPATH=os.pathsep.join(search)) as server:
        found = facts(server, "model")
    assert (found["tiny"], found["helper"], found["psutil"]) == ("own", "shared", None)
    assert Path(found["numpy_file"]).is_relative_to(environment)
    assert set(environment.rglob("*")) == before


def test_an_environment_serves_config_completion_calls_to_other_models_and_restarts(repository, tmp_path):
    make_venv(tmp_path / "env", tiny="OUTPUT = 'OWN'")
    add_model(repository, "caller", parameter("EXECUTION_ENV_PATH", tmp_path / "env"), {"model.py": CALLER})
    add_reporter(repository, "plain")
    with serving("serve", repository) as server:
        (first,) = server.descendants(str(tmp_path / "env/bin/python"))
        first.kill()
        server.wait_for_log("starting another")
        eventually(lambda: server.post("/v2/models/caller/infer", REQUEST).status == 200)
        assert json.loads(server.infer("caller", {"X": floats(1)})["OWN"][0])["prefix"] == sys.prefix


def test_check_imports_a_model_in_its_environment_and_reports_one_that_is_missing(repository, tmp_path):
    make_venv(tmp_path / "env", tiny="OUTPUT = 'OWN'")
    add_model(repository, "caller", parameter("EXECUTION_ENV_PATH", tmp_path / "env"), {"model.py": CALLER})
    add_reporter(repository, "lost", environment="absent.tar.gz")
    (finding,) = json.loads(inferbus("check", "--json", repository).stdout)["findings"]
    assert finding["severity"] == "error" and "lost/absent.tar.gz does not exist" in finding["message"]


def test_an_environment_that_cannot_run_a_model_names_cause_and_fix(repository, tmp_path):
    make_venv(tmp_path / "broken", numpy="raise ImportError('half installed')")
    packages = make_venv(tmp_path / "old")
    (packages / "old.pth").write_text("import sys; sys.version_info = (3, 8, 0)\n")
    packages = make_venv(tmp_path / "foreign")
    (packages / "abi.pth").write_text("import sysconfig; sysconfig.get_config_vars()['EXT_SUFFIX'] = '.other.so'\n")
    (tmp_path / "empty").mkdir()
    expected = {
        "broken": "ImportError: half installed",
        "old": "it has Python 3.8; make the environment again with Python 3.11",
        "foreign": "it lacks numpy, msgspec, ml_dtypes; add them",
        "empty": "has no bin/python",
        "absent": "does not exist",
    }
    for name in expected:
        add_reporter(repository, name, environment=tmp_path / name)
    found = reasons(repository)
    for name, words in expected.items():
        assert words in found[name]


def test_a_bad_archive_is_refused_and_writes_nothing_outside(repository, tmp_path, cache):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("kept")
    file, link = tarfile.REGTYPE, tarfile.SYMTYPE
    archives = {
        "climbing": ("leads outside", ("../../../../outside/new", file, "x")),
        "absolute": ("leads outside", (f"{outside}/new", file, "x")),
        "hard": ("leads outside", ("a", tarfile.LNKTYPE, f"{outside}/kept"), ("a", file, "x")),
        "links": ("both a link and", ("a", link, str(outside)), ("a/new", link, "x")),
        "through": ("both a link and", ("a", link, str(outside)), ("a/new", file, "x")),
        "pipe": ("device or a pipe", ("a", tarfile.FIFOTYPE, "")),
        "large": ("raise INFERBUS_MAX_ENVIRONMENT_GIB", ("a", file, "x" * 2**21)),
        "moved": ("which this host lacks", ("bin/python", link, f"{outside}/python")),
        "crashing": ("its Python does not run", ("bin/python", file, "#!/bin/sh\nexit 3")),
        "cut": ("not a whole tar archive", ("a", file, os.urandom(50_000).hex())),
    }
    for name, (_, *entries) in archives.items():
        make_tar(add_reporter(repository, name, environment="env.tar.gz") / "env.tar.gz", *entries)
    os.truncate(repository / "cut" / "env.tar.gz", 30_000)
    found = reasons(repository, INFERBUS_MAX_ENVIRONMENT_GIB="0.001")
    for name, (words, *_) in archives.items():
        assert words in found[name]
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("kept", "kept")]
    assert not list(cache.glob("archive-*/"))
