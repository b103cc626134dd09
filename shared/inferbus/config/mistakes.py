"""Holds a config's outline against Triton's schema: names every mistake, and salvages the rest."""

import re
from collections import Counter
from collections.abc import Iterator

from google.protobuf import message_factory, text_format

from inferbus.config.problems import FieldPath, Problem
from inferbus.config.spelling import Descriptor, guess_constant, guess_field
from inferbus.config.syntax import Entry, Outline, Token, unfilled
from inferbus.protocol.protos import Message, model_config_pb2
from inferbus.system.errors import quoted

MAX_MISTAKES = 200

PLACEHOLDER = re.compile(r"\$\{[^{}\n]{1,200}\}|\{\{ *[A-Za-z_][\w.]* *(?:\|[^{}\n]{0,200})?\}\}")

_BARE_PLACEHOLDER = re.compile(r"_*[A-Z][A-Z0-9_]+")
_FREE_TEXT = ("parameters", "metric_tags")


def placeholders_in_strings(entries: list[Entry], free_text_too: bool) -> Iterator[Problem]:
    """A model may give `${...}` in its parameters a meaning of its own, so a server leaves those alone."""
    for entry in entries:
        if entry.children is not None and (free_text_too or entry.name not in _FREE_TEXT):
            yield from placeholders_in_strings(entry.children, free_text_too)
        elif entry.value.kind == "string":
            yield from (unfilled(entry.value, found) for found in PLACEHOLDER.findall(entry.value.text))


class Salvage:
    """Corrects the outline's misspelt names in place, so that later problems find their lines."""

    def __init__(self, outline: Outline) -> None:
        self.problems = list(outline.problems)
        self.unread: list[FieldPath] = [] if outline.sound else [()]
        self.config: Message = model_config_pb2.ModelConfig()
        text_format.Merge(self._block(outline.entries, self.config.DESCRIPTOR, (), closed=True), self.config)

    def _block(self, entries: list[Entry], block: Descriptor, path: FieldPath, closed: bool) -> str:
        kept: list[str] = []
        counts = Counter[str]()
        first_by_slot: dict[str, Entry] = {}
        for entry in entries:
            if len(self.problems) >= MAX_MISTAKES:
                self.unread.append(())
                break
            if (field := self._field(entry, block, path, closed)) is None:
                continue
            at = (*path, field.name, counts[field.name]) if field.is_repeated else (*path, field.name)
            counts[field.name] += 1
            if not field.is_repeated:
                first = first_by_slot.setdefault((field.containing_oneof or field).name, entry)
                if entry.in_list:
                    self._note(entry.label, f"{field.name} takes one value, not a list", "remove the [ ]")
                if first is not entry:
                    if first.label is not entry.label:
                        message = f"{field.name} cannot follow the {first.name} of line {first.label.line}"
                        self._note(entry.label, message, "keep one of the two")
                    continue
            if (value := self._value(entry, field, at)) is None:
                self.unread.append(at)
                value = "{}" if field.message_type else None  # so that later items keep their places
            if value is not None:
                kept.append(f"{field.name}: {value}")
        return " ".join(kept)

    def _field(self, entry: Entry, block: Descriptor, path: FieldPath, closed: bool) -> Descriptor | None:
        if entry.name not in block.fields_by_name:
            here = tuple(part for part in path if isinstance(part, str))
            guess = guess_field(entry.name, block, here)
            # A block that lacks its end swallows the fields after it, which are not at fault.
            if closed or guess.place != (entry.name,):
                self._note(entry.label, f"{'.'.join(here) or 'a config'} has no field {quoted(entry.name)}", guess.fix)
            if not guess.only_misspelt:
                self.unread += [guess.place] if guess.place else []
                return None
            entry.name = guess.place[-1]
        return block.fields_by_name[entry.name]

    def _value(self, entry: Entry, field: Descriptor, at: FieldPath) -> str | None:
        token = entry.value
        if token.kind == "placeholder":
            self.problems.append(unfilled(token, token.text))
        elif field.message_type and entry.children is not None:
            return f"{{ {self._block(entry.children, field.message_type, at, entry.closed)} }}"
        elif field.message_type:
            inner = field.message_type.fields
            example = f"{inner[0].name}: {token.text:.100}" if len(inner) == 1 else "..."
            self._note(
                token, f"{field.name} is a block, not {quoted(token.text)}", f"write {field.name} {{ {example} }}"
            )
        elif entry.children is not None:
            self._note(token, f"{field.name} is not a block", f"write {_expected(field)} in place of the {{ }}")
        else:
            return token.text if _accepts(field, token.text) else self._mend_scalar(token, field)
        return None

    def _mend_scalar(self, token: Token, field: Descriptor) -> str | None:
        bare = token.text.strip("\"'")
        if field.enum_type:
            mended = guess_constant(bare, list(field.enum_type.values_by_name))
        elif field.type == field.TYPE_STRING:
            mended = None if _BARE_PLACEHOLDER.fullmatch(token.text) and field.name != "name" else f'"{bare}"'
        else:
            mended = bare.lower().removesuffix(".0")
        if mended and _accepts(field, mended):
            self._note(token, f"{field.name} cannot be {quoted(token.text)}", f"write {field.name}: {mended:.300}")
            return mended
        if _BARE_PLACEHOLDER.fullmatch(token.text) and not field.enum_type:
            message = f"{quoted(token.text)} looks like an unfilled template placeholder"
            self._note(token, message, f"replace it with {_expected(field)}")
        elif not (token.kind == "string" and PLACEHOLDER.search(token.text)):  # which has its own report
            self._note(token, f"{field.name} cannot be {quoted(token.text)}", f"write {_expected(field)}")
        return None

    def _note(self, token: Token, message: str, fix: str) -> None:
        # The items of a list share the field's name, and so its mistakes.
        if (problem := token.problem(message, fix)) not in self.problems:
            self.problems.append(problem)


def _accepts(field: Descriptor, text: str) -> bool:
    try:
        text_format.Parse(f"{field.name}: {text}", message_factory.GetMessageClass(field.containing_type)())
    except (text_format.ParseError, ValueError):
        return False
    return True


def _expected(field: Descriptor) -> str:
    if field.enum_type:
        return f"one of {', '.join(name for name in field.enum_type.values_by_name if name != 'TYPE_INVALID')}"
    return {
        field.TYPE_STRING: "text in quotes",
        field.TYPE_BOOL: "true or false",
        field.TYPE_FLOAT: "a number",
        field.TYPE_DOUBLE: "a number",
        field.TYPE_INT32: "a whole number below 2^31",
        field.TYPE_UINT32: "a whole number from 0, below 2^32",
        field.TYPE_UINT64: "a whole number from 0",
    }.get(field.type, "a whole number, such as -1 for any size" if field.name == "dims" else "a whole number")
