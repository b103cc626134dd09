"""A short chaos run. The seed's first faults hit a worker, a gateway, NATS and Redis."""

import json

from kit.processes import inferbus


def test_every_request_ends_in_one_right_answer_or_one_clear_error():
    run = inferbus("chaos", "--seed=447790", "--faults=5", "--rate=200", "--json")
    report = json.loads(run.stdout)
    assert {row["fault"].split(" for ")[0].rstrip(" 12") for row in report["faults"]} == {
        "kill worker",
        "freeze worker",
        "kill nats",
        "wipe redis",
        "kill gateway",
    }
    for row in report["requests"]:
        assert row["right"] > 0 and row["right"] + row["clear errors"] == row["sent"], row
    # How long a stall lasts depends on the machine, so that is left to full runs.
    assert [what for what in report["broken"] if "stalled" not in what] == []
