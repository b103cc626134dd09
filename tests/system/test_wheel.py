"""Other tests run from the source tree, and would not notice a file that the wheel lacks."""

import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_file_of_the_console(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    wanted = (ROOT / "gateway").glob("inferbus_gateway/console/*.*")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if "/console/" in name}
    assert held == {path.relative_to(ROOT / "gateway").as_posix() for path in wanted}
    assert "inferbus_gateway/console/index.html" in held
