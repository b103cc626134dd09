"""The report: one HTML file, with no script, that asks for nothing else."""

import difflib
import math
from collections.abc import Iterator, Sequence
from html import escape

from inferbus import __version__
from inferbus.system.host import usable_cores
from inferbus_loadtest.perf.tables import Row, shown
from inferbus_loadtest.tune.chart import Dot, chart
from inferbus_loadtest.tune.result import Edit, Result
from inferbus_loadtest.tune.space import described
from inferbus_loadtest.tune.trials import p99_of

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --line: #8884; --quiet: #7b828c; --current: #d9730d; --tuned: #2574db }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 960px; margin: 2em auto; padding: 0 1em }
h1, p, li, h3 { overflow-wrap: anywhere } h2 { margin-top: 1.8em; font-size: 1.2em } h3 { font-size: 1em }
#verdict { font-size: 1.2em; border-left: 4px solid var(--tuned); padding-left: .8em }
.quiet { color: var(--quiet) } .wide, pre { overflow-x: auto } .wide + .wide { margin-top: 1.2em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25em 1.2em .25em 0; border-bottom: 1px solid var(--line); vertical-align: top }
td.number { white-space: nowrap } #trials { font-size: 13px }
pre { background: #8881; padding: .8em } ins, del { text-decoration: none }
ins { background: #2a44 } del { background: #e334 }
svg { width: 100% } text { fill: currentColor; font-size: 13px; text-anchor: middle } text.end { text-anchor: end }
.grid { stroke: var(--line) } .limit { stroke: #d33; stroke-dasharray: 6 4; stroke-width: 1.5 }
.frontier { fill: none; stroke: currentColor; stroke-width: 1.5 } circle { fill: currentColor }
.other { color: var(--quiet); opacity: .6 } .current { color: var(--current) } .tuned { color: var(--tuned) }
</style>"""


def report_html(result: Result) -> str:
    return "\n".join([_HEAD, *_body(result), "</html>\n"])


def _body(result: Result) -> Iterator[str]:
    outcome, title = result.outcome, escape(f"Tuning {result.model}")
    yield f'<title>{title}</title><h1>{title}</h1><p id="verdict">{escape(result.verdict)}</p>'
    yield "<ul>" + "".join(f"<li>{escape(note[:1].upper() + note[1:])}.</li>" for note in result.notes()) + "</ul>"
    yield _table("comparison", result.comparison()) + _table("changes", result.changes())
    yield (
        f'<p class="quiet">{len(outcome.trials)} trials in {result.seconds:.0f} s, on {usable_cores()} cores, with '
        f"inferbus {__version__}. Rounds of fresh measurements behind these figures: {outcome.rounds}. Throughput at "
        "the limit is interpolated between the runs on either side of it; the other columns are one measured run.</p>"
    )
    yield "<h2>Throughput and latency</h2>" + chart(list(_dots(result)), result.limit_ms)
    keys = {"current": "current config"} | ({"tuned": "tuned config"} if result.edits else {}) | {"other": "others"}
    legend = " &nbsp; ".join(f'<span class="{kind}">●</span> {name}' for kind, name in keys.items())
    yield f"<p>{legend} &nbsp; ― the frontier. A dot is one config with one number of callers; point at it to see.</p>"
    if result.edits:
        yield "<h2>Changes</h2>" + "".join(map(_diff, result.edits.values()))
    if (run := outcome.best.best_run) and run.stages:
        rows: list[Row] = [
            {"model": s.model, "queue ms": shown(s.queue_ms), "compute ms": shown(s.compute_ms)}
            | {"mean batch": shown(s.batch_size)}
            for s in run.stages
        ]
        yield "<h2>Where the time goes with the best config</h2>" + _table("stages", rows)
    yield "<h2>Every trial</h2>" + _table("trials", result.trials())


def _dots(result: Result) -> Iterator[Dot]:
    kinds = {result.outcome.best.point: "tuned", result.space.original: "current"}
    for trial in result.outcome.trials:
        config = described(result.space.changes(trial.point))
        for run in trial.runs:
            if 0 < p99_of(run) < math.inf and (not trial.problem or trial.point in kinds):
                label = f"{config}; concurrency {run.concurrency}"
                yield Dot(p99_of(run), run.throughput, kinds.get(trial.point, "other"), label)


def _table(name: str, rows: Sequence[Row]) -> str:
    if not rows:
        return ""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    head = "".join(f"<th>{escape(column)}" for column in columns)
    body = "".join("<tr>" + "".join(_cell(str(row[column])) for column in columns) for row in rows)
    return f'<div class="wide"><table id="{name}"><thead><tr>{head}<tbody>{body}</table></div>'


def _cell(text: str) -> str:
    return ('<td class="number">' if text[:1].isdigit() else "<td>") + escape(text)


def _diff(edit: Edit) -> str:
    lines = list(difflib.unified_diff(edit.before.splitlines(), edit.after.splitlines(), lineterm=""))[2:]
    tags = [{"+": "ins", "-": "del"}.get(line[0], "span") for line in lines]
    marked = "\n".join(f"<{tag}>{escape(line)}</{tag}>" for tag, line in zip(tags, lines, strict=True))
    return f"<h3>{escape(str(edit.file))}</h3><pre>{marked}</pre>"
