"""Turns users' files into text. No encoding is ever guessed, since a wrong guess gives wrong labels and no error."""

import json

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a file's byte order mark names."""
    return encoding if (encoding := json.detect_encoding(head)) in _MARKED else None


def decode_text(raw: bytes, encoding: str = "utf-8") -> str:
    """`encoding` is for a file with no byte order mark. Raises `ValueError`, which names the cause and the fix."""
    encoding = marked_encoding(raw) or encoding
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"line {line} is not {encoding.removesuffix('-sig').upper()}; save it as UTF-8") from None
    if "\0" in text:
        raise ValueError("it holds NUL characters, as UTF-16 with no byte order mark does; save it as UTF-8")
    return text
