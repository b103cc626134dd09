"""What a Python model writes in its folder is kept, though it runs from a copy."""

import contextlib
import sqlite3
import threading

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


RECORDS = """
import sqlite3
from pathlib import Path
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.log = Path(args["model_repository"], "log").open("a", buffering=1)
        self.rows = sqlite3.connect(Path(args["model_repository"], "rows.db"), isolation_level=None)
        self.rows.executescript("pragma journal_mode=wal; create table if not exists t(x)")

    def execute(self, requests):
        self.log.write("x\\n")
        self.rows.execute("insert into t values(1)")
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", requests[0].inputs()[0].as_numpy())])]
"""


def test_nothing_that_a_model_writes_is_lost_when_it_is_reloaded_under_traffic(repository, threads):
    folder = add_model(repository, "records", f'backend: "python"\n{BATCHED}', {"model.py": RECORDS})
    answers, stop = [], threading.Event()

    def keep_asking(server):
        while not stop.is_set():
            answers.append(server.infer("records", {"X": floats([1])}))

    with serving("serve", repository, "--model-control-mode=explicit", "--load-model=*") as server:
        asking = threads.submit(keep_asking, server)
        try:
            eventually(lambda: len(answers) > 10)
            add_model(repository, "records", files={"model.py": RECORDS}, versions=[2])
            assert server.post("/v2/repository/models/records/load").status == 200
            before = len(answers)
            eventually(lambda: len(answers) > before + 10 or asking.done())
        finally:
            stop.set()
        asking.result()
    with contextlib.closing(sqlite3.connect(folder / "rows.db")) as rows:
        assert rows.execute("select count(*) from t").fetchone() == (len(answers),)
    assert (folder / "log").read_text() == "x\n" * len(answers)
