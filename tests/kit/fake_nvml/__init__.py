"""A machine with pretended GPUs. With its variables, a process finds `pynvml` here."""

import importlib.util
import json
import os
from pathlib import Path

FOLDER = Path(__file__).with_name("site")
MIB = 2**20


def gpu(letter, mib=8000, **fields):
    """A field that is None, or left out, is one that the device does not support."""
    usual = {"foreign": 0, "pid_offset": 0, "percent": 0, "milliwatts": 0, "limit_milliwatts": 0, "millijoules": 0}
    return {"uuid": f"GPU-{letter * 8}", "name": f"Card {letter}", "total": mib * MIB} | usual | fields


def load_fake():
    spec = importlib.util.spec_from_file_location("pynvml", FOLDER / "pynvml.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


class Machine:
    def __init__(self, folder, *gpus):
        folder.mkdir(exist_ok=True)
        self.folder, self._gpus = folder, gpus
        self.variables = {
            "FAKE_NVML": str(folder),
            "INFERBUS_GPUS": "all",
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(max(8, len(gpus))))),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(FOLDER), os.environ.get("PYTHONPATH")])),
        }
        self._write()

    def change(self, index, **fields):
        self._gpus[index].update(fields)
        self._write()

    def allocate(self, index, pid, mib):
        (self.folder / f"{self._gpus[index]['uuid']}.{pid}.{mib * MIB}").touch()

    def _write(self):
        (draft := self.folder / "draft").write_text(json.dumps(self._gpus))
        draft.replace(self.folder / "gpus.json")
