"""Configs for the tally model, and a call within a sequence."""

from kit.repository import X_TO_Y
from kit.server import floats

NEVER_IDLE = "max_sequence_idle_microseconds: 600000000"

_CONTROLS = """
control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
control_input { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } }
"""
_ID = 'control_input { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }'

# Two slots each.
DIRECT = f"max_batch_size: 2 {X_TO_Y} sequence_batching {{ direct {{}} {NEVER_IDLE} {_CONTROLS} }}\n"
OLDEST = f"max_batch_size: 2 {X_TO_Y} sequence_batching {{ oldest {{}} {NEVER_IDLE} {_CONTROLS} {_ID} }}\n"


def advance(server, model, key, x, protocol="http", start=False, end=False, **orders):
    flags = {"sequence_id": key, "sequence_start": start, "sequence_end": end}
    return server.infer(model, {"X": floats([x])}, protocol, parameters=orders, **flags)["Y"].item()
