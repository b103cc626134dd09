"""The outline of a config.pbtxt: its fields and their lines. Unlike protobuf's parser, this reads on past mistakes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from inferbus.config.problems import FieldPath, Problem
from inferbus.system.errors import quoted

MAX_TOKENS = 200_000
MAX_DEPTH = 32

COMMENT = r"\#[^\n]*+"
STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""

_TOKEN = re.compile(
    rf"""(?P<space>\s++|{COMMENT})
    |(?P<string>{STRING})
    |(?P<placeholder>\$\{{[^{{}}\n]*+\}}|\$\w++|\{{\{{[^{{}}\n]*+\}}\}}|<[\w -]++>)
    |(?P<directive>\{{%[^\n]{{0,500}}?(?:%\}}|$))
    |(?P<foreign_comment>//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z))
    |(?P<decoration>```[^\n]*+|\.\.\.|\u2026)
    |(?P<colour>\x1b\[[0-9;]*+m)
    |(?P<curly_string>[\u201c\u201d\u2018\u2019][^\u201c\u201d\u2018\u2019"\n]*+[\u201c\u201d\u2018\u2019"]?)
    |(?P<open_string>["'][^\n]*+)
    |(?P<word>[\w+.-][\w+./-]*+)
    |(?P<mark>.)""",
    re.VERBOSE | re.MULTILINE,
)
_CLOSERS = {"{": "}", "<": ">", "[": "]"}
_SCALARS = ("string", "word", "placeholder")
_SKIPPED = {
    "foreign_comment": "begin each line of a comment with #",
    "decoration": "remove it, since it belongs to the page that this was copied from",
    "colour": "remove it, since it is a terminal's colour code",
    "directive": "render the template first",
}


class Token(NamedTuple):
    kind: str
    text: str
    line: int
    column: int

    def problem(self, message: str, fix: str) -> Problem:
        return Problem(message, fix, line=self.line, column=self.column)


@dataclass
class Entry:
    """One value of a field. A list gives an entry for each of its items."""

    name: str
    label: Token  # where the name is written
    value: Token  # a scalar, or the bracket that opens a block
    children: "list[Entry] | None" = None
    in_list: bool = False
    closed: bool = True

    @property
    def key(self) -> str | None:
        return next((child.value.text.strip("\"'") for child in self.children or () if child.name == "key"), None)


@dataclass
class Outline:
    entries: list[Entry] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    sound: bool = True  # false where the nesting or a value had to be guessed

    def line_of(self, path: FieldPath) -> int | None:
        """The line of a field, or of the nearest block around it that is written."""
        line, inside, chosen = None, self.entries, list[Entry]()
        for part in path:
            if isinstance(part, int):
                chosen = chosen[part : part + 1]
            else:
                chosen = [e for e in chosen if e.key == part] or [e for e in inside if e.name == part]
            if not chosen:
                break
            line, inside = chosen[0].value.line, [child for entry in chosen for child in entry.children or ()]
        return line


def unfilled(token: Token, placeholder: str) -> Problem:
    return token.problem(f"{quoted(placeholder)} is an unfilled template placeholder", "replace it with its value")


def read_outline(text: str) -> Outline:
    outline = Outline()
    try:
        _Reader(list(_tokens(text, outline)), outline).read_block(outline.entries, None, ())
    except _OverLimitError as error:
        outline.sound = False
        outline.problems.append(error.args[0])
    return outline


class _OverLimitError(Exception):
    pass


def _tokens(text: str, outline: Outline) -> Iterator[Token]:
    line, line_start, count = 1, 0, 0
    for match in _TOKEN.finditer(text):
        token = Token(match.lastgroup or "", match[0], line, match.start() - line_start + 1)
        if "\n" in token.text:
            line, line_start = line + token.text.count("\n"), match.start() + token.text.rindex("\n") + 1
        if token.kind == "space":
            continue
        if (count := count + 1) > MAX_TOKENS:
            raise _OverLimitError(
                token.problem(f"mistakes are looked for in {MAX_TOKENS} tokens at most", "shorten it")
            )
        if token.kind in _SKIPPED:
            outline.problems.append(token.problem(f"{quoted(token.text)} is not config syntax", _SKIPPED[token.kind]))
        elif token.kind == "curly_string":
            straight = '"' + token.text.strip('\u201c\u201d\u2018\u2019"') + '"'
            outline.problems.append(token.problem(f"{quoted(token.text)} has curly quotes", f"write {straight:.300}"))
            yield token._replace(kind="string", text=straight)
        elif token.kind == "open_string":
            outline.sound = False
            outline.problems.append(token.problem(f"{quoted(token.text)} has no closing quote", "add it on this line"))
            yield token._replace(kind="string", text='""')
        else:
            yield token
    yield Token("end", "", line, 1)


class _Reader:
    def __init__(self, tokens: list[Token], outline: Outline) -> None:
        self._ahead = tokens[::-1]
        self._outline = outline

    @property
    def _next(self) -> Token:
        return self._ahead[-1]

    def read_block(self, entries: list[Entry], opener: Token | None, outer: tuple[str, ...]) -> bool:
        """`outer` has the brackets that would close the blocks around this one. Says whether this one was closed."""
        closers = (*outer, _CLOSERS[opener.text]) if opener else outer
        if opener and len(closers) > MAX_DEPTH:
            raise _OverLimitError(opener.problem(f"blocks nest more than {MAX_DEPTH} deep", "close the earlier ones"))
        while self._next.kind != "end" and self._next.text not in closers:
            token = self._ahead.pop()
            if token.kind == "word" or (token.kind == "string" and self._next.text == ":"):
                self._read_field(entries, token, closers)
                self._take(",", ";")
            elif token.kind == "placeholder":
                self._lose(unfilled(token, token.text))
            else:
                self._lose(token.problem(f"{quoted(token.text)} stands where a field's name should", "remove it"))
                if token.text in ("{", "<"):
                    self.read_block(entries, token, closers)
        return opener is None or self._close(opener)

    def _read_field(self, entries: list[Entry], label: Token, closers: tuple[str, ...]) -> None:
        name = label.text.strip("\"'")
        if label.kind == "string":
            self._note(label, f"the field name {quoted(name)} is in quotes, as in JSON", "remove the quotes")
        separator = self._take(":", "=")
        if separator == "=":
            self._note(label, f"{quoted(name)} is followed by '='", "write ':'")
        if not separator and self._next.kind in _SCALARS and self._next.line > label.line:
            self._lose(label.problem(f"{quoted(name)} has no value", "add one, or { } if it is a block"))
            return
        first, opener = len(entries), self._next
        if self._take("["):
            self._read_list(entries, label, opener, (*closers, "]"))
        elif entry := self._read_value(label, closers):
            entries.append(entry)
        else:
            self._lose(label.problem(f"{quoted(name)} has no value", "add one, or remove the field"))
        if not separator and entries[first:] and entries[first].children is None:
            self._note(label, f"{quoted(name)} has no colon before its value", "add ':'")

    def _read_list(self, entries: list[Entry], label: Token, opener: Token, closers: tuple[str, ...]) -> None:
        separated = True
        while not self._at_field() and (entry := self._read_value(label, closers)):
            if not separated:
                self._note(entry.value, f"two items of {quoted(label.text)} have no comma between them", "add ','")
            entry.in_list = True
            entries.append(entry)
            separated = bool(self._take(","))
        if self._next.kind == "word" and self._ahead[-2].text == ":" and not (entries and entries[-1].label is label):
            self._lose(opener.problem(f"{quoted(label.text)} has fields directly inside [ ]", "put { } around them"))
            self.read_block([], opener, closers[:-1])
        else:
            self._close(opener)

    def _read_value(self, label: Token, closers: tuple[str, ...]) -> Entry | None:
        name, value = label.text.strip("\"'"), self._next
        if self._take("{", "<"):
            children: list[Entry] = []
            return Entry(name, label, value, children, closed=self.read_block(children, value, closers))
        if value.kind not in _SCALARS or self._at_field():
            return None
        pieces = [self._ahead.pop().text]
        while value.kind == self._next.kind == "string" and self._ahead[-2].text != ":":
            pieces.append(self._ahead.pop().text)
        return Entry(name, label, value._replace(text=" ".join(pieces)))

    def _at_field(self) -> bool:
        return self._next.kind == "word" and self._ahead[-2].text in (":", "{", "[")

    def _close(self, opener: Token) -> bool:
        if closed := bool(self._take(closer := _CLOSERS[opener.text])):
            return closed
        self._lose(opener.problem(f"this {opener.text!r} is never closed", f"add {closer!r} where its contents end"))
        return closed

    def _take(self, *marks: str) -> str:
        return self._ahead.pop().text if self._next.text in marks else ""

    def _note(self, token: Token, message: str, fix: str) -> None:
        self._outline.problems.append(token.problem(message, fix))

    def _lose(self, problem: Problem) -> None:
        self._outline.sound = False
        self._outline.problems.append(problem)
