"""Finds the files of a model."""

import contextlib
from pathlib import Path


def find_file(folder: Path, name: str) -> Path | None:
    """Prefer the exact name, but accept another letter case, as the file systems of macOS and Windows do."""
    with contextlib.suppress(OSError, ValueError):
        if (folder / name).exists():
            return folder / name
        return next((entry for entry in sorted(folder.iterdir()) if entry.name.lower() == name.lower()), None)
    return None
