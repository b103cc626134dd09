"""Runs as rows, for people and for spreadsheets."""

from collections.abc import Iterator, Sequence

from inferbus_loadtest.perf.runs import Run

Row = dict[str, object]

_SHOWN_LATENCIES = ("mean", "p50", "p90", "p95", "p99")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def shown(value: float | None) -> str:
    """With about three figures, and no exponent."""
    return "-" if value is None else f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def progress(run: Run) -> str:
    figures = f"{shown(run.throughput)} a second, p99 {shown(run.latency_ms.get('p99'))} ms"
    return f"{run.model} at {' '.join(_level(run))}: {figures}"


def summary(run: Run) -> Row:
    latencies = {f"{name} ms": shown(run.latency_ms.get(name)) for name in _SHOWN_LATENCIES}
    return _label(run) | {"infer/s": shown(run.throughput), **latencies, "requests": run.requests, "failed": run.failed}


def stages(run: Run) -> Iterator[Row]:
    if not (mean_ms := run.latency_ms.get("mean")):
        return
    for stage in run.stages:
        times = {"queue ms": shown(stage.queue_ms), "compute ms": shown(stage.compute_ms)}
        share = min(1, ((stage.queue_ms or 0) + stage.compute_ms) / mean_ms)
        yield _label(run) | {"in": stage.model, "share": f"{share:.0%}", **times, "batch": shown(stage.batch_size)}
    if run.stages and (rest := 1 - sum((each.queue_ms or 0) + each.compute_ms for each in run.stages) / mean_ms) > 0:
        yield _label(run) | {"in": "(the rest)", "share": f"{rest:.0%}"}


def warnings(runs: Sequence[Run]) -> Iterator[str]:
    """Each once, with the levels at which it holds."""
    levels: dict[tuple[str, str, str], list[str]] = {}
    for run in runs:
        kind, level = _level(run)
        for warning in run.warnings:
            levels.setdefault((run.model, kind, warning), []).append(level)
    for (model, kind, warning), held_at in levels.items():
        yield f"warning: {model} at {kind} {', '.join(held_at)}: {warning}"


def flat(run: Run) -> Row:
    row: Row = {name: getattr(run, name) for name in ("model", "protocol", "concurrency", "rate", "batch_size")}
    row |= {"throughput": run.throughput} | {f"{name}_ms": value for name, value in run.latency_ms.items()}
    row |= {name: getattr(run, name) for name in ("requests", "failed", "stable", "server_ms", "generator_cpu")}
    row["warnings"] = "; ".join(run.warnings)
    for stage in run.stages:
        prefix = "" if stage.model == run.model else f"{stage.model}."
        row |= {f"{prefix}queue_ms": stage.queue_ms, f"{prefix}compute_ms": stage.compute_ms}
        row[f"{prefix}mean_batch_size"] = stage.batch_size
    return {_inert(name): _inert(value) if isinstance(value, str) else value for name, value in row.items()}


def _inert(text: str) -> str:
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _level(run: Run) -> tuple[str, str]:
    return ("rate", f"{run.rate:g}") if run.rate else ("concurrency", str(run.concurrency))


def _label(run: Run) -> Row:
    kind, level = _level(run)
    return {"model": run.model, kind: level}
