"""Takes the manual's pages apart into blocks, commands and inline code."""

import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(r"^ *(```|~~~)(\S*)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)
_SHELL_PUNCTUATION = set("();<>|&")


class Step(NamedTuple):
    command: str
    shown_output: str = ""


class Block(NamedTuple):
    place: str
    language: str
    text: str

    @property
    def file(self):
        """The path in its first line, if it shows a whole file."""
        named = re.match(r"# (\S+\.\w+)\n", self.text)
        return named and named[1]

    @property
    def steps(self):
        text = re.sub(r"\\\n *", "", self.text)
        if self.language == "console":
            return [Step(*part.split("\n", 1)) for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
        return [Step(line) for line in text.splitlines() if line] if self.language == "sh" else []


def blocks_of(page, language=None):
    text = page.read_text()
    return [
        Block(f"{page.relative_to(ROOT)}:{len(text[: found.start()].splitlines()) + 1}", found[2], found[3])
        for found in _FENCED.finditer(text)
        if language in (None, found[2])
    ]


def prose_of(page):
    return _FENCED.sub("", page.read_text())


def inline_code_of(page):
    """Under a table's heading such as `inferbus bench …`, each row's first cell is joined to it."""
    prose = prose_of(page)
    for start, rows in re.findall(r"^\| `(inferbus [\w ]+?) ?…?` \|.*\n\|[-:|]+\n((?:\|.*\n)+)", prose, re.MULTILINE):
        yield from (f"{start} {rest}" for rest in re.findall(r"^\| `([^`]+)`", rows, re.MULTILINE))
    yield from (" ".join(code.split()).removesuffix(" …") for code in re.findall(r"`([^`]+)`", prose))


def calls_in(command, program):
    """The arguments of each call of a program in a line of shell, also as compose's operator."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = [";", *lexer]
    for index, word in enumerate(words):
        if word == program and (_is_punctuation(before := words[index - 1]) or before == "operator" or "=" in before):
            yield list(takewhile(lambda each: not _is_punctuation(each), words[index + 1 :]))


def _is_punctuation(word):
    return bool(word) and set(word) <= _SHELL_PUNCTUATION
