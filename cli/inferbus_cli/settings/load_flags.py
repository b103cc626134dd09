"""What the commands that make load share: their flags, and the values in them."""

import argparse
import re
import resource
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from inferbus.system.errors import SetupError, quoted
from inferbus_cli.tables import printable
from inferbus_loadtest.perf.traffic import Inputs, Traffic

MAX_LEVELS = 1000
MAX_CONCURRENCY = 10_000
MAX_DURATION_S = 7 * 24 * 3600

_UNITS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_MADE_UP = ("random", "zero")


def add_input_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    inputs = "a file or folder of real inputs, or random (the default) or zero; may be repeated"
    add("--input-data", metavar="[MODEL=]PATH", help=inputs, action="append", default=[])
    add("--shape", type=_shape, metavar="NAME:D1,D2", help="an input's, less the batch", action="append", default=[])
    add("--batch-size", type=whole(1, 2**20), default=1, metavar="N", help="rows in each request (default: 1)")


def inputs_for(model: str, models: Sequence[str], flags: argparse.Namespace) -> Inputs:
    sources = []
    for text in flags.input_data:
        owner, equals, rest = text.partition("=")
        if not (equals and owner in models):
            sources.append(text)
        elif owner == model:
            sources.append(rest)
    paths = [Path(source).expanduser() for source in sources if source not in _MADE_UP]
    return Inputs(paths, "zero" in sources, dict(flags.shape), flags.batch_size)


def check_shapes_are_used(flags: argparse.Namespace, traffic: Sequence[Traffic]) -> None:
    known = [tensor["name"] for each in traffic for tensor in each.configs[each.model]["input"]]
    if stray := [name for name, _ in flags.shape if name not in known]:
        raise SetupError(f"--shape names {quoted(stray[0])}; the inputs are {quoted(known)}")


def allow_many_connections() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def say(progress: str) -> None:
    print(printable(progress), file=sys.stderr, flush=True)


def duration(zero_too: bool = False) -> Callable[[str], float]:
    """Gives seconds. The unit is needed, since tools differ on what a bare number means."""

    def read(text: str) -> float:
        match = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(\D*)", text.strip().lower())
        if match and (match[2] in _UNITS or not float(match[1])):
            seconds = float(match[1]) * _UNITS.get(match[2], 0)
            if (zero_too or seconds) and seconds <= MAX_DURATION_S:
                return seconds
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected a time with its unit, as 50ms, 2s or 5m")

    return read


def whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,18}", text.strip()) and least <= int(text) <= most:
            return int(text)
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected a whole number from {least} to {most}")

    return read


def number(least: float, most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        if re.fullmatch(r"[0-9]*\.?[0-9]+", text.strip()) and least <= float(text) <= most:
            return float(text)
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected a number from {least:g} to {most:g}")

    return read


def levels(read_one: Callable[[str], float]) -> Callable[[str], list[float]]:
    """A,B,C as they are; FIRST:LAST by doubling; FIRST:LAST:STEP by that step."""

    def read(text: str) -> list[float]:
        found: list[float] = []
        for part in text.split(","):
            level, *rest = map(read_one, part.split(":"))
            last = rest[0] if rest else level
            if len(rest) > 2 or last < level:
                raise argparse.ArgumentTypeError(f"got {quoted(part)}; expected N, FIRST:LAST or FIRST:LAST:STEP")
            while level < last and len(found) < MAX_LEVELS:
                found.append(level)
                level = round(level + (rest[1] if rest[1:] else level), 6)
            if level == last or not rest[1:]:
                found.append(last)
        if len(found) >= MAX_LEVELS:
            raise argparse.ArgumentTypeError(f"{quoted(text)} has too many levels; expected under {MAX_LEVELS}")
        return found

    return read


def _shape(text: str) -> tuple[str, list[int]]:
    match = re.fullmatch(r"(.+)[:=]\[?([0-9]{1,9}(?:[,x] ?[0-9]{1,9})*)\]?", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"got {quoted(text)}; expected an input and its sizes, as image:3,224,224")
    return match[1], [int(size) for size in re.split("[,x]", match[2])]
