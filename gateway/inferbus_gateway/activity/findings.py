"""Says in plain words what recent counts show about each model, and what to do. No I/O."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from inferbus.system.errors import quoted
from inferbus_gateway.activity.measures import Activity, StepTime
from inferbus_gateway.core.descriptions import is_decoupled

ENOUGH_REQUESTS = 20
NOTICEABLE_MS = 2  # a shorter wait may be only the way through NATS
MOST = 0.5
LONE_BATCH = 1.25  # requests a batch, below which batches are said not to form
OFTEN_UNLIKE = 0.25  # of the batches
OFTEN_FAILING = 0.05

Level = Literal["warning", "note"]

_MORE_CAPACITY = "Add instances or workers, or let `inferbus tune` search for a better config."


@dataclass(frozen=True)
class Finding:
    model: str
    version: int
    kind: str
    level: Level  # a note costs callers little today
    headline: str
    detail: str
    advice: str


class Subject(NamedTuple):
    activity: Activity
    config: Mapping[str, Any]
    is_default: bool = True

    def finding(self, kind: str, headline: str, detail: str, advice: str, level: Level = "warning") -> Finding:
        return Finding(self.activity.model, self.activity.version, kind, level, headline, detail, advice)


def findings(subjects: Sequence[Subject]) -> list[Finding]:
    """Warnings first."""
    found = [each for subject in subjects for each in (*_faults(subject), _slowness(subject, subjects)) if each]
    return sorted(found, key=lambda finding: finding.level != "warning")


def _faults(subject: Subject) -> Iterator[Finding]:
    seen = subject.activity
    requests = seen.answered + seen.failed
    if seen.restarts:
        detail = f"Its process died and was replaced {'once' if seen.restarts == 1 else f'{seen.restarts} times'}."
        yield subject.finding("crashes", "its process crashes", detail, "The worker's log says how it ended.")
    if requests < ENOUGH_REQUESTS or seen.failed < OFTEN_FAILING * requests:
        return
    if seen.rejected > MOST * seen.failed:
        detail = f"{seen.rejected} of {requests} requests met the limit on its queue's size or time."
        yield subject.finding("rejections", "its queue turns requests away", detail, _MORE_CAPACITY)
    else:
        detail, advice = f"{seen.failed} of {requests} requests failed.", "Each caller was told why in its answer."
        yield subject.finding("failures", f"{seen.failed / requests:.0%} of requests fail", detail, advice)


def _slowness(subject: Subject, subjects: Sequence[Subject]) -> Finding | None:
    if subject.activity.answered - subject.activity.cache_hits < ENOUGH_REQUESTS:
        return None
    if subject.activity.steps:
        return _step_queue(subject, subjects)
    return _lone_batches(subject) or _long_queue(subject)


def _step_queue(ensemble: Subject, subjects: Sequence[Subject]) -> Finding | None:
    seen = ensemble.activity
    step = max(seen.steps, key=lambda each: each.waiting_ms * each.calls)
    waiting_ms = step.waiting_ms * min(step.calls / seen.answered, 1)  # not every request runs every step
    if not _is_most(waiting_ms, seen.mean_ms):
        return None
    name, model = quoted(step.model), _model_of(step, subjects)
    cause = _slowness(model, ()) if model else None
    if cause is None:
        advice = f"Add instances or workers for {name}."
    else:
        advice = f"In {name}, {cause.headline}. {cause.advice}"
    return ensemble.finding(
        "step_queue",
        f"{min(waiting_ms / seen.mean_ms, 1):.0%} of its latency is the queue of step {name}",
        f"A request takes {_ms(seen.mean_ms)}. It waits {_ms(step.waiting_ms)} for that step, which then runs for "
        f"{_ms(step.running_ms)}.",
        advice,
    )


def _model_of(step: StepTime, subjects: Sequence[Subject]) -> Subject | None:
    named = (each for each in subjects if each.activity.model == step.model)
    return next(
        (e for e in named if (e.is_default if step.version is None else e.activity.version == step.version)), None
    )


def _lone_batches(subject: Subject) -> Finding | None:
    seen, config = subject.activity, subject.config
    limit, requests = config["max_batch_size"], seen.answered - seen.cache_hits
    had_room = seen.mean_rows * 2 <= limit  # callers may fill the batches themselves
    # A stream is counted when it ends, long after its batch.
    streams = is_decoupled(config)
    if not had_room or requests >= LONE_BATCH * seen.batches or "sequence_batching" in config or streams:
        return None
    kind, cause, why, advice = _why_alone(seen, config)
    detail = f"{requests} requests ran in {seen.batches} batches, though {limit} rows fit in one. {why}"
    level: Level = "warning" if kind == "shapes_differ" or _is_most(seen.queue_ms, seen.mean_ms) else "note"
    return subject.finding(kind, f"batches never form: {cause}", detail, advice, level)


def _why_alone(seen: Activity, config: Mapping[str, Any]) -> tuple[str, str, str, str]:
    if (batching := config.get("dynamic_batching")) is None:
        why, advice = "Without it, each request runs alone.", "Add `dynamic_batching { }` to its config.pbtxt."
        return "no_dynamic_batching", "it has no dynamic_batching", why, advice
    if seen.unlike_shapes >= OFTEN_UNLIKE * seen.batches:
        why = f"{min(seen.unlike_shapes / seen.batches, 1):.0%} of them left requests of another shape waiting."
        advice = "Pad the inputs to a few fixed lengths, or let the `inferbus.pad` parameter pad them."
        if "inferbus.pad" in config["parameters"]:
            advice = "Raise `inferbus.pad.max_waste`, and see that `inferbus.pad` names every input that varies."
        return "shapes_differ", "shapes differ", why, advice
    delay_ms = batching["max_queue_delay_microseconds"] / 1000
    if 1 in batching["preferred_batch_size"] and _is_most(seen.queue_ms, seen.mean_ms):
        why = "So a request leaves alone unless a larger preferred size can be filled."
        return "prefers_one", "preferred_batch_size has 1", why, "Take 1 out of `preferred_batch_size`."
    why, advice = "When an instance is free, only one request is there for it.", "Batches will form as the load grows."
    if delay_ms:
        why += f" It waits up to {_ms(delay_ms)} for others, in vain."
        advice = "Lower `max_queue_delay_microseconds`, or send more requests at once."
    return "few_callers", "too few callers at once", why, advice


def _long_queue(subject: Subject) -> Finding | None:
    seen, config = subject.activity, subject.config
    # Waiting out the batch that is running is the ordinary price of batching.
    if not _is_most(seen.queue_ms, seen.mean_ms) or seen.queue_ms < 2 * seen.compute_ms:
        return None
    delay_ms = config.get("dynamic_batching", {}).get("max_queue_delay_microseconds", 0) / 1000
    limit, advice = config["max_batch_size"], _MORE_CAPACITY
    if delay_ms >= MOST * seen.queue_ms and seen.mean_rows < 0.9 * limit:
        advice = f"Its batches wait up to {_ms(delay_ms)} to fill. Lower `max_queue_delay_microseconds`."
    elif limit > 1 and seen.unlike_shapes >= MOST * seen.batches and seen.mean_rows * 2 <= limit:
        advice = "Its batches stay small because shapes differ. Pad the inputs, as the `inferbus.pad` parameter does."
    elif limit and seen.mean_rows >= 0.9 * limit:
        advice = "Its batches are full. Raise `max_batch_size`, or add instances or workers."
    headline = f"{min(seen.queue_ms / seen.mean_ms, 1):.0%} of its latency is its queue"
    detail = f"A request waits {_ms(seen.queue_ms)}, and then runs for {_ms(seen.compute_ms)}."
    return subject.finding("long_queue", headline, detail, advice)


def _is_most(part_ms: float, whole_ms: float) -> bool:
    return part_ms >= NOTICEABLE_MS and part_ms > MOST * whole_ms


def _ms(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 10 else f"{value:.2g} ms"
