"""Each module here is `inferbus bench NAME`. It has a pydantic `Settings`, and `async run(bed, settings) -> Report`."""

import sys

Report = dict[str, list[dict[str, object]]]  # tables, by title


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)
