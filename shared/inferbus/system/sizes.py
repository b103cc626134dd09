"""Amounts of memory, as people write and read them."""

import re

_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def read_size(text: str) -> int:
    """Units are those of Kubernetes: 2G and 2GB are 2 * 1000**3 bytes, and 2Gi and 2GiB are 2 * 1024**3."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", text.strip().lower(), re.ASCII)
    if match is None:
        raise ValueError("expected a size such as 512MiB or 8GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])


def shown_size(size: float) -> str:
    """Only nothing is shown as 0."""
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(size / 2**20, size > 0):.0f} MiB"
