"""Writes a tuned config beside the user's, or in its place."""

import itertools
import os
import shutil
from pathlib import Path

from inferbus.config.text import read_text
from inferbus_loadtest.tune.result import Edit


def tuned_path(config: Path, model: str, output: Path | None) -> Path:
    return (output / model if output else config.parent) / f"{config.stem}.tuned.pbtxt"


def write_tuned(edit: Edit, path: Path) -> None:
    """With the line ends of the user's file."""
    newline = "\r\n" if edit.file.exists() and b"\r\n" in edit.file.read_bytes() else "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(edit.after, "utf-8", newline=newline)


def is_untouched(edit: Edit) -> bool:
    """Whether the user's file is still the one that was tuned."""
    return (read_text(edit.file) if edit.file.exists() else "") == edit.before


def apply(edit: Edit) -> Path | None:
    """Gives where the old config is kept. A server that polls sees the old file or the new, never a part."""
    real, kept = edit.file.resolve(), None
    write_tuned(edit, draft := real.with_name(f".{real.name}.{os.getpid()}"))
    if real.exists():
        names = (edit.file.with_name(f"{edit.file.stem}.before-{number}.pbtxt") for number in itertools.count(1))
        shutil.copy2(real, kept := next(name for name in names if not name.exists()))
        shutil.copymode(real, draft)
    draft.replace(real)
    return kept
