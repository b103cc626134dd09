"""The files and classes that docs/architecture.md names exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/architecture.md").read_text()
PACKAGES = ("shared", "gateway", "workers", "cli", "tests")
FILES = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]


def test_every_file_that_it_names_exists():
    named = set(re.findall(r"`([\w/]+\.py)`", PAGE))
    assert len(named) > 20
    assert [name for name in named if not any(path.match(name) for path in FILES)] == []


def test_every_class_and_method_that_it_names_exists():
    source = "".join(path.read_text() for path in FILES)
    named = {part for name in re.findall(r"`([A-Z][a-z]\w+(?:\.\w+)?)`", PAGE) for part in name.split(".")}
    assert len(named) > 10
    assert [name for name in named if not re.search(rf"(class|def) {name}\b", source)] == []
