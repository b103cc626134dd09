"""Each module here is `inferbus bench NAME`. It has a pydantic `Settings`, and `async run(bed, settings) -> Report`.

One that sets `USES_BROKERS = False` also runs where NATS and Redis are not installed.
"""

import sys

Rows = list[dict[str, object]]
Report = dict[str, Rows]  # tables, by title


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
