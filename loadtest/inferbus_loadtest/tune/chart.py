"""Throughput against latency, as SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from inferbus_loadtest.perf.tables import shown

WIDTH, HEIGHT = 920, 420
LEFT, RIGHT, TOP, BOTTOM = 70, 900, 20, 370


class Dot(NamedTuple):
    p99_ms: float
    throughput: float
    kind: str  # its CSS class
    label: str


def frontier(dots: Sequence[Dot]) -> list[Dot]:
    """Those that no other beats in both latency and throughput, quickest first."""
    best: list[Dot] = []
    for dot in sorted(dots, key=lambda dot: (dot.p99_ms, -dot.throughput)):
        if not best or dot.throughput > best[-1].throughput:
            best.append(dot)
    return best


def chart(dots: Sequence[Dot], limit_ms: float) -> str:
    if not dots:
        return "<p>No config could be measured.</p>"
    label = "Throughput against p99 latency, for every run"
    parts = "".join(_parts(dots, limit_ms))
    return f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}">{parts}</svg>'


def _parts(dots: Sequence[Dot], limit_ms: float) -> Iterator[str]:
    latencies = [dot.p99_ms for dot in dots] + [limit_ms] * math.isfinite(limit_ms)
    least, most = min(latencies) / 1.5, max(latencies) * 1.5
    highest = 1.05 * max(dot.throughput for dot in dots) or 1
    step = _round_numbers(highest / 8, highest)[0]

    def x(ms: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(ms / least) / math.log(most / least), 1)

    def y(throughput: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * throughput / highest, 1)

    for ms in _round_numbers(least, most):
        yield f'<path class="grid" d="M{x(ms)} {TOP}V{BOTTOM}"/><text x="{x(ms)}" y="{BOTTOM + 18}">{ms:g}</text>'
    for level in (step * count for count in range(int(highest / step) + 1)):
        yield f'<path class="grid" d="M{LEFT} {y(level)}H{RIGHT}"/>'
        yield f'<text class="end" x="{LEFT - 8}" y="{y(level) + 4}">{level:g}</text>'
    yield f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 8}">p99 latency in ms, on a logarithmic scale</text>'
    yield f'<text transform="translate(14 {(TOP + BOTTOM) / 2}) rotate(-90)">inferences a second</text>'
    if math.isfinite(limit_ms):
        yield f'<path class="limit" d="M{x(limit_ms)} {TOP}V{BOTTOM}"/>'
        yield f'<text x="{x(limit_ms)}" y="{TOP - 6}">limit: {limit_ms:g} ms</text>'
    corners = " ".join(f"{x(dot.p99_ms)},{y(dot.throughput)}" for dot in frontier(dots))
    yield f'<polyline class="frontier" points="{corners}"/>'
    for dot in sorted(dots, key=lambda dot: dot.kind != "other"):
        title = escape(f"{dot.label}: {shown(dot.throughput)} a second, p99 {shown(dot.p99_ms)} ms")
        place = f'cx="{x(dot.p99_ms)}" cy="{y(dot.throughput)}" r="{3.5 if dot.kind == "other" else 5}"'
        yield f'<circle class="{dot.kind}" {place}><title>{title}</title></circle>'


def _round_numbers(least: float, most: float) -> list[float]:
    powers = range(math.floor(math.log10(least)), math.floor(math.log10(most)) + 1)
    return [number for power in powers for lead in (1, 2, 5) if least <= (number := lead * 10.0**power) <= most]
