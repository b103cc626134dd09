"""Prints, as JSON, the public names of a fake library, and those of them that the real one lacks or spells otherwise.

Its arguments: `cupy`, `tensorrt` or `torch`, the real library's folder, and any shared libraries to load first.
"""

import ctypes
import enum
import importlib
import inspect
import json
import re
import sys
import types
from pathlib import Path


def members(fake):
    """What a module, a namespace or a class offers, with the attributes that its constructor gives an instance."""
    if isinstance(fake, enum.EnumType):
        return dict(fake.__members__)
    found = {name: getattr(fake, name) for name in vars(fake) if not name.startswith("_")}
    if isinstance(fake, type):
        found |= {n: v for n, v in vars(fake).items() if inspect.isfunction(v) and n.startswith("__")}
        source = inspect.getsource(found["__init__"]) if "__init__" in found else ""
        found |= dict.fromkeys(re.findall(r"self\.([a-z]\w*)(?=[\w., ]* = )", source))
    return {name: member for name, member in found.items() if name != "__init__"}


def real_parameters(real):
    """Those of each overload. Compiled functions tell them only in their docstrings."""
    if inspect.isfunction(real):
        return [list(inspect.signature(real).parameters)]
    lists = re.findall(rf"{real.__name__}\((.*)\)", real.__doc__ or "")
    plain = (re.sub(r"\[.*?\]+|<.*?>|(:|=)[^,]*", "", text) for text in lists)
    return [[part.split()[-1] for part in text.split(",") if part.strip(" */")] for text in plain]


def differences(path, fake, real, seen):
    for name, member in members(fake).items():
        seen.append(where := f"{path}.{name}")
        if not hasattr(real, name):
            # A class written in Python shows its instances' attributes only in its docstring.
            if member is not None or not any(name in _text_of(base) for base in real.__mro__):
                yield f"{where} does not exist"
        elif isinstance(member, type | types.SimpleNamespace):
            yield from differences(where, member, getattr(real, name), seen)
        elif type(member) is int and type(getattr(real, name)) is int and member != getattr(real, name):
            yield f"{where} is {getattr(real, name)}"
        elif inspect.isfunction(member) and not name.startswith("__"):
            ours, overloads = list(inspect.signature(member).parameters), real_parameters(getattr(real, name))
            if not any(theirs[: len(ours)] == ours for theirs in overloads):
                yield f"{where} takes {overloads}, not {ours}"


def _text_of(base):
    return re.findall(r"\w+", base.__doc__ or "")


def main(library, folder, *shared_libraries):
    for path in shared_libraries:
        ctypes.CDLL(path)
    sys.path[:0] = fakes = [str(Path(__file__).with_name(name)) for name in ("site", "runtimes")]
    fake = importlib.import_module("fake_torch_cuda" if library == "torch" else library)
    del sys.modules[fake.__name__]
    sys.path[: len(fakes)] = [folder]
    real = importlib.import_module("tensorrt_bindings" if library == "tensorrt" else library)
    assert real.__file__.startswith(folder)
    seen = []
    print(json.dumps({"wrong": list(differences(library, fake, real, seen)), "seen": seen}))


if __name__ == "__main__":
    main(*sys.argv[1:])
