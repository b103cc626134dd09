"""What a Python model writes in its folder is kept, though it runs from a copy."""

from kit.processes import eventually
from kit.repository import BATCHED, add_model
from kit.server import floats, serving

COUNTS = """
from pathlib import Path
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.count = Path(__file__).with_name("count")
        with Path(args["model_repository"], "log").open("a") as log:
            log.write("started ")

    def execute(self, requests):
        self.count.write_text(str(count := int(self.count.read_text()) + 1))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", requests[0].inputs()[0].as_numpy() * count)])]

    def finalize(self):
        self.count.with_name("finalized").touch()
"""


def test_a_models_files_outlast_a_kill_and_a_stop_and_cause_no_reload(repository, tmp_path):
    folder = add_model(repository, "counts", f'backend: "python"\n{BATCHED}', {"model.py": COUNTS, "count": "0"})
    flags = "--model-control-mode=poll", "--repository-poll-secs=0.1", f"--model-cache-dir={tmp_path / 'cache'}"

    def count(server):
        return server.infer("counts", {"X": floats([1])})["Y"].item()

    with serving("serve", repository, *flags) as server:
        assert (folder / "log").read_text() == "started " and count(server) == 1
        eventually(lambda: (folder / "1/count").read_text() == "1")
        add_model(repository, "later", f'backend: "python"\n{BATCHED}', {"model.py": COUNTS})
        eventually((repository / "later/log").exists)  # so the repository has been polled since
        assert count(server) == 2
        server.child.kill()
        server.child.wait()
    with serving("serve", repository, *flags) as server:
        assert count(server) == 3
    assert (folder / "log").read_text() == "started started " and (folder / "1/count").read_text() == "3"
    assert (folder / "1/finalized").exists()
