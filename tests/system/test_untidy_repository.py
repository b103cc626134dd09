import pytest

from kit.processes import inferbus
from kit.repository import MODELS, add_model
from kit.server import floats, serving

CONFIG = """platform: "python"
input [
  {{ name: "X", data_type: TYPE_FP32, dims: [{size},], }},
]
output [ {{ name: "Y", data_type: TYPE_FP32, dims: [{size}] }}, ]
version_policy {{ all {{ }} }}
"""


@pytest.fixture
def untidy(repository):
    folder = add_model(repository, "m", None, {"model.py": MODELS / "puppet.py", "notes.txt": ""}, versions=(1, 2))
    for version in (1, 2):
        text = CONFIG.format(size=version)
        (folder / str(version) / "config.pbtxt").write_text(text, "utf-8-sig", newline="\r\n")
    for place in (repository, folder):
        (place / ".ipynb_checkpoints").mkdir()
        (place / "__MACOSX").mkdir()
        (place / ".DS_Store").touch()
        (place / "README.md").touch()
    return repository


def test_check_accepts_a_repository_as_people_write_it(untidy):
    assert inferbus("check", untidy).stdout == "0 errors, 0 warnings\n"


def test_each_version_is_served_by_the_config_in_its_own_folder(untidy):
    with serving("serve", untidy) as server:
        for version in (1, 2):
            assert server.get(f"/v2/models/m/versions/{version}/config").json["input"][0]["dims"] == [version]
        assert server.infer("m", {"X": floats(1, 2)})["Y"].shape == (2,)
