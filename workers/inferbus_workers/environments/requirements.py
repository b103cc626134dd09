"""Reads a requirements file, as far as is needed to tell when it has changed and what it asks for."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from inferbus.config.text import read_text
from inferbus.system.errors import LoadError

_OPTION = re.compile(r"(--[\w-]+|-\w)[=\s]*(.*)")
_FIND_LINKS = re.compile(r"(?:^|\s)(?:-f|--find-links)[=\s]*(\"[^\"]*\"|'[^']*'|\S+)")
_LOCATION = re.compile(r"(?:[\w.-]+\s*(?:\[.*?\])?\s*@\s*)?(.+?)(?:\[[^/]*\])?\s*(?:;.*)?")
_ARCHIVES = (".whl", ".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# pip writes some of these into a project as it builds it, which must not look like a change.
_BY_PRODUCTS = re.compile(r"\..*|build|__pycache__|.*\.egg-info")


@dataclass
class Requirements:
    lines: list[str] = field(default_factory=list)  # of every file, without comments
    named: list[str] = field(default_factory=list)  # to be found in an index
    located: list[str] = field(default_factory=list)  # given by URL, which for a path is a file: URL
    constraints: list[Path] = field(default_factory=list)
    projects: list[Path] = field(default_factory=list)  # local folders, to which an install may point back
    files: list[Path] = field(default_factory=list)  # every local file that pip may install from


def read_requirements(path: Path) -> Requirements:
    found = Requirements()
    _read(path, found, including=(), constraining=False)
    return found


def _read(path: Path, found: Requirements, including: tuple[Path, ...], constraining: bool) -> None:
    if any(path.resolve() == outer.resolve() for outer in including):
        raise LoadError(f"{path} includes itself; remove that line from {including[-1]}")
    if not path.is_file():
        raise LoadError(f"{path} is not a file; add it, or remove the line that names it")
    base = (*including, path)[0].parent  # pip's working directory
    for line in _lines(path):
        found.lines.append(line)
        option, value = match.groups() if (match := _OPTION.fullmatch(line)) else ("", line)
        value = re.split(r"\s+--", value)[0]  # such as --hash
        if option in ("-r", "--requirement", "-c", "--constraint"):
            constrains = option in ("-c", "--constraint")
            if included := _local(value, path.parent):
                found.constraints += [included] if constrains else []
                _read(included, found, (*including, path), constrains)
            else:
                found.located.append(value)
        elif option not in ("", "-e", "--editable"):
            for link in _FIND_LINKS.findall(line):
                folder = _local(link, path.parent)
                found.files += sorted(filter(_is_archive, folder.glob("*"))) if folder else []
        elif not constraining:
            _add_requirement(value, base, found)


def _add_requirement(text: str, base: Path, found: Requirements) -> None:
    place = match[1] if (match := _LOCATION.fullmatch(text)) else text
    if not ("/" in place or place.startswith(".") or place.endswith(_ARCHIVES)):
        found.named.append(text)
    elif (local := _local(place, base)) is None:
        found.located.append(place)
    else:
        found.located.append(local.as_uri())
        found.projects += [local] if local.is_dir() else []
        found.files += [local] if local.is_file() else _project_files(local)


def _lines(path: Path) -> Iterator[str]:
    uncommented = "\n".join(re.sub(r"(^|\s)#.*", "", line) for line in read_text(path).splitlines())
    if "\0" in uncommented:  # as in UTF-16 with no byte order mark
        raise LoadError(f"there are NUL characters in {path.name}; remove them, and save it as UTF-8")
    for line in uncommented.replace("\\\n", "").splitlines():
        if line := line.strip():
            yield re.sub(r"\$\{([A-Z0-9_]+)\}", lambda match: os.environ.get(match[1], match[0]), line)


def _local(place: str, base: Path) -> Path | None:
    place = place.strip("\"'")
    if place.startswith("file:"):
        place = unquote(re.sub(r"^file:(//(localhost)?)?|#.*", "", place))
    return None if "://" in place else Path(os.path.normpath(base / place))


def _is_archive(path: Path) -> bool:
    return path.name.endswith(_ARCHIVES) and path.is_file()


def _project_files(project: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(project):
        folders[:] = sorted(name for name in folders if not _BY_PRODUCTS.fullmatch(name))
        yield from filter(Path.is_file, (Path(parent, name) for name in sorted(files)))
