"""Matches a config's tensor names to the places of a PyTorch model's arguments or results."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from inferbus.system.errors import LoadError, quoted

Places = Mapping[str, int]

_INDEXED = re.compile(r".*__(\d+)")
_LAST_KEY = re.compile(r"\[([^\[\]]*[^\[\]\d][^\[\]]*)\]$")


def match_names(what: str, names: Sequence[str], own: Places) -> dict[str, int]:
    """By the model's own names if all are such; else by a trailing __INDEX if all have one; else in order.

    Raises `LoadError` where the order would give a name another tensor than the one that it names.
    """
    if set(names) <= own.keys():
        return {name: own[name] for name in names}
    indexed = {name: int(match[1]) for name in names if (match := _INDEXED.fullmatch(name))}
    if len(indexed) == len(names):
        return indexed
    near = {_loosely(name): place for name, place in own.items()}
    for place, name in enumerate(names):
        meant = own.get(name, indexed.get(name, near.get(_loosely(name), place)))
        if meant != place:
            raise LoadError(
                f"{what} {quoted(name)} is number {place} in config.pbtxt, but names the model's number {meant}; "
                + (f"call them all by the model's names, {list(own)}, or " if own else "")
                + "end each name in __INDEX"
            )
    return {name: place for place, name in enumerate(names)}


def places_of(names: Sequence[str]) -> dict[str, int]:
    return {name: place for place, name in enumerate(names)}


def keys_of(paths: Sequence[str]) -> dict[str, int]:
    """The keys that end paths such as RESULT[logits], where only one path ends so."""
    keys = [match[1] if (match := _LAST_KEY.search(path)) else None for path in paths]
    counts = Counter(keys)
    return {key: place for place, key in enumerate(keys) if key and counts[key] == 1}


def _loosely(name: str) -> str:
    """Without case, separators or a plural. Numbered names stay, since INPUT1 may well be the model's input2."""
    return name if name[-1:].isdigit() else re.sub(r"[\W_]|e?s?$", "", name.casefold())
