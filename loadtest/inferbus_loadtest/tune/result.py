"""A finished search, in words and as JSON."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from inferbus.system.sizes import shown_size
from inferbus_loadtest.perf.tables import Row, shown
from inferbus_loadtest.tune.search import FINAL_GAIN, Outcome
from inferbus_loadtest.tune.space import Space, described, shown_value
from inferbus_loadtest.tune.trials import Trial, p99_of

FORMAT = 1
UNSTEADY = 1.25  # between the highest and the lowest score of one config


@dataclass(frozen=True)
class Edit:
    file: Path  # the user's
    before: str
    after: str


@dataclass(frozen=True)
class Result:
    model: str
    space: Space
    outcome: Outcome
    edits: Mapping[str, Edit]  # by model; none if nothing beats the current config
    seconds: float
    input_notes: Sequence[str] = ()

    @property
    def limit_ms(self) -> float:
        return self.outcome.best.limit_ms

    @property
    def gain(self) -> float | None:
        """In throughput, as a factor. None unless both configs are within the limits."""
        before, after = self.outcome.original.score, self.outcome.best.score
        return round(after / before, 3) if min(before, after) > 0 else None

    @property
    def verdict(self) -> str:
        original, best = self.outcome.original, self.outcome.best
        within = f" with p99 within {self.limit_ms:g} ms" if math.isfinite(self.limit_ms) else ""
        if not self.edits and best.score > 0:
            return f"Nothing beats the current config by {FINAL_GAIN:.0%}. It gives {standing(best)}{within}."
        if not self.edits:
            return f"Nothing beats the current config, though {standing(best)}."
        if self.gain:
            return f"The tuned config gives {standing(best)}{within}, {self.gain:.2f} times the current one."
        if best.score > 0:
            return f"The tuned config gives {standing(best)}{within}. With the current one, {standing(original)}."
        return f"No config meets the limit. With the quickest, {standing(best)}; now {standing(original)}."

    def notes(self) -> Iterator[str]:
        yield from self.input_notes
        if self.outcome.ran_out:
            yield "the time ran out before the search had ended; a larger --time-budget may find more"
        if self.edits and self.outcome.rounds < 2:
            yield "there was no time to repeat the comparison, so the gain may be partly noise"
        scores = [t.score for t in self.outcome.trials if t.point == self.space.original and t.score > 0]
        if scores and max(scores) > UNSTEADY * min(scores):
            spread = f"from {shown(min(scores))} to {shown(max(scores))} a second"
            yield f"the current config gave {spread}, so the figures are unsteady; use a quiet machine, or more time"
        if run := self.outcome.best.best_run:
            yield from (warning for warning in run.warnings if "did not settle" not in warning)

    def changes(self) -> list[Row]:
        pairs = zip(self.space.knobs, self.outcome.best.point, strict=True)
        return [
            {"model": model, "setting": name, "current": shown_value(name, current), "tuned": shown_value(name, value)}
            for (model, name, current, _), value in pairs
            if value != current
        ]

    def comparison(self) -> list[Row]:
        sides = {"current": self.outcome.original} | ({"tuned": self.outcome.best} if self.edits else {})
        return [{"config": name, **figures(trial)} for name, trial in sides.items()]

    def trials(self) -> list[Row]:
        return [
            {"trial": number, "config": described(self.space.changes(t.point)), **figures(t), "problem": t.problem}
            for number, t in enumerate(self.outcome.trials, 1)
        ]

    def as_json(self) -> dict[str, object]:
        return {
            "format": FORMAT,
            "model": self.model,
            "p99_limit_ms": self.limit_ms if math.isfinite(self.limit_ms) else None,
            "improved": bool(self.edits),
            "gain": self.gain,
            "verdict": self.verdict,
            "notes": list(self.notes()),
            "seconds": round(self.seconds, 1),
            "original": self._trial_as_json(self.outcome.original),
            "best": self._trial_as_json(self.outcome.best),
            "trials": list(map(self._trial_as_json, self.outcome.trials)),
        }

    def _trial_as_json(self, trial: Trial) -> dict[str, object]:
        return {
            "changes": self.space.changes(trial.point),
            "throughput": round(trial.score, 3) if trial.score > 0 else None,
            "memory_bytes": trial.memory_bytes,
            "problem": trial.problem,
            "runs": list(map(dataclasses.asdict, trial.runs)),
        }


def standing(trial: Trial) -> str:
    if trial.problem:
        return trial.problem
    return f"{shown(trial.score)} a second" if trial.score > 0 else f"p99 is {shown(-trial.score)} ms at best"


def figures(trial: Trial) -> Row:
    row: Row = {"infer/s at the limit": shown(trial.score if trial.score > 0 else None)}
    run = trial.best_run if trial.best_run and math.isfinite(p99_of(trial.best_run)) else None
    row |= {"callers": run.concurrency if run else "-", "their infer/s": shown(run.throughput if run else None)}
    row |= {f"{name} ms": shown(run.latency_ms[name] if run else None) for name in ("p50", "p99")}
    return row | {"memory": shown_size(trial.memory_bytes) if trial.memory_bytes else "-"}
