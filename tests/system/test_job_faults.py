"""Jobs when processes are killed."""

import json

from kit.processes import inferbus


def test_each_row_is_answered_once_though_the_producer_nats_and_a_worker_are_killed():
    done = inferbus("bench", "job_faults", "--rows=4000", "--work-secs=3", "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert [fault["killed"] for fault in report["Faults"]] == ["producer", "nats", "worker"]
    assert report["The job"][0]["right"] == 4000
