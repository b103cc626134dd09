"""One tuning, from starting the server to the result."""

import time
from collections.abc import Callable

from inferbus_loadtest.tune.result import Edit, Result, standing
from inferbus_loadtest.tune.rig import Rig
from inferbus_loadtest.tune.search import Search
from inferbus_loadtest.tune.space import Point, described
from inferbus_loadtest.tune.trials import Trial

RUNS_IN_BUDGET = 150
RUN_S = (0.25, 10)  # the shortest and the longest


def run_s_for(budget_s: float) -> float:
    return min(max(budget_s / RUNS_IN_BUDGET, RUN_S[0]), RUN_S[1])


async def tune(rig: Rig, began_at: float, budget_s: float, say: Callable[[str], None]) -> Result:
    async def try_point(point: Point, callers: int) -> Trial:
        trial = await rig.trial(point, callers)
        what = described(rig.space.changes(point))
        say(f"[{time.monotonic() - began_at:.0f} of {budget_s:.0f} s] {what} -> {standing(trial)}")
        return trial

    outcome = await Search(rig.space, try_point, time.monotonic, began_at + budget_s).run()
    texts = rig.texts_at(outcome.best.point)
    edits = {name: Edit(rig.files[name], rig.texts[name], text) for name, text in texts.items()}
    return Result(rig.job.model, rig.space, outcome, edits, time.monotonic() - began_at, rig.traffic.notes)
