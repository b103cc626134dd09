"""Puts new settings into the text of a config.pbtxt, and leaves the rest of it as it was written."""

import re
from collections.abc import Mapping, Sequence

from inferbus.config.syntax import COMMENT, Entry, Token
from inferbus.config.text import config_text, examine_config, parse_config
from inferbus.protocol.protos import Message
from inferbus.samples.requests import Config
from inferbus_loadtest.tune.space import BATCH, DELAY, INSTANCES, THREAD_PARAMETERS, THREADS

Place = tuple[str | int, ...]  # fields' names; a number picks among repeated ones

_PREFERRED = ("dynamic_batching", "preferred_batch_size")
_NUMBERS = re.compile(r"\w+\s*:\s*(?:\[[^\]#]*\]|\w+)(?:[ \t]*[,;])?")


def with_settings(text: str, served: Config, settings: Mapping[str, int]) -> str:
    """`served` is the config as a server completes it. Where the layout cannot be kept, all is printed anew."""
    written = parse_config(text, "config.pbtxt")
    wanted = parse_config(text, "config.pbtxt")
    _set_fields(wanted, served, settings)
    edited = _edited(text, written, wanted)
    if not (reading := examine_config(edited)).problems and reading.config == wanted:
        return edited
    comments = [line.strip() + "\n" for line in text.split("\n") if re.fullmatch(rf"\s*{COMMENT}", line)]
    return "".join(comments) + config_text(wanted)


def _set_fields(config: Message, served: Config, settings: Mapping[str, int]) -> None:
    if BATCH in settings:
        # max_batch_size is never lowered: that would refuse callers' larger requests, and break ensembles.
        size, most = settings[BATCH], served["max_batch_size"]
        config.max_batch_size = max(size, most)
        config.dynamic_batching.SetInParent()
        config.dynamic_batching.preferred_batch_size[:] = [size] * (size < most)
    if DELAY in settings:
        config.dynamic_batching.max_queue_delay_microseconds = settings[DELAY]
    if INSTANCES in settings:
        for group in config.instance_group or [config.instance_group.add()]:
            group.count = settings[INSTANCES]
    if THREADS in settings:
        config.parameters[THREAD_PARAMETERS[served["backend"]]].string_value = str(settings[THREADS])


def _edited(text: str, old: Message, new: Message) -> str:
    if new.max_batch_size != old.max_batch_size:
        text = _set(text, ("max_batch_size",), str(new.max_batch_size))
    if new.HasField("dynamic_batching") and not old.HasField("dynamic_batching"):
        text = _appended(text, "dynamic_batching { }")
    before, after = old.dynamic_batching, new.dynamic_batching
    if after.preferred_batch_size != before.preferred_batch_size:
        text = _without_numbers(text, _PREFERRED)
        for size in after.preferred_batch_size:
            text = _set(text, _PREFERRED, f"[ {size} ]")
    if (delay_us := after.max_queue_delay_microseconds) != before.max_queue_delay_microseconds:
        text = _set(text, ("dynamic_batching", "max_queue_delay_microseconds"), str(delay_us))
    for index, group in enumerate(new.instance_group):
        if not old.instance_group:
            text = _appended(text, f"instance_group [ {{ count: {group.count} }} ]")
        elif group.count != old.instance_group[index].count:
            text = _set(text, ("instance_group", index, "count"), str(group.count))
    for key, parameter in new.parameters.items():
        value = f'"{parameter.string_value}"'
        if key not in old.parameters:
            text = _appended(text, f'parameters {{ key: "{key}" value: {{ string_value: {value} }} }}')
        elif parameter != old.parameters[key]:
            keys = [entry.key for entry in _find(text, ("parameters",))]
            index = max((index for index, each in enumerate(keys) if each == key), default=len(keys))
            text = _set(text, ("parameters", index, "value", "string_value"), value)
    return text


def _set(text: str, place: Place, value: str) -> str:
    if found := _find(text, place):
        start = _offset(text, found[0].value)
        return text[:start] + value + text[start + len(found[0].value.text) :]
    field = f"{place[-1]}: {value}"
    if not (blocks := _find(text, place[:-1])):
        return _appended(text, field)
    opener, inside = blocks[0].value, blocks[0].children or []
    start = _offset(text, opener) + 1
    if inside and inside[0].label.line > opener.line:  # a field a line, so this gets one too
        start = _offset(text, inside[0].label._replace(column=1))
        return text[:start] + re.split(r"[^ \t]", text[start:], maxsplit=1)[0] + field + "\n" + text[start:]
    return f"{text[:start]} {field}{'' if text[start].isspace() else ' '}{text[start:]}"


def _without_numbers(text: str, place: Place) -> str:
    for label in sorted({entry.label for entry in _find(text, place)}, key=lambda token: token[2:], reverse=True):
        if match := _NUMBERS.match(text, _offset(text, label)):
            before, after = text[: match.start()], text[match.end() :].lstrip(" \t")
            is_whole_line = before.rstrip(" \t").endswith("\n") and after.startswith("\n")
            text = before.rstrip(" \t") + after[1:] if is_whole_line else before + after
    return text


def _appended(text: str, line: str) -> str:
    return text + "\n" * (text != "" and not text.endswith("\n")) + line + "\n"


def _find(text: str, place: Place) -> Sequence[Entry]:
    inside, chosen = examine_config(text).outline.entries, list[Entry]()
    for part in place:
        chosen = chosen[part : part + 1] if isinstance(part, int) else [e for e in inside if e.name == part]
        inside = [child for entry in chosen for child in entry.children or ()]
    return chosen


def _offset(text: str, token: Token) -> int:
    return sum(len(line) + 1 for line in text.split("\n")[: token.line - 1]) + token.column - 1
