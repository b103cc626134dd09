"""Reads config.pbtxt and label files as people and their editors save them."""

import codecs
import re
from pathlib import Path

from google.protobuf import text_format

from inferbus.errors import LoadError
from inferbus.protos import Message, model_config_pb2

MAX_FILE_BYTES = 64 * 2**20

_COMMENT = r"#[^\n]*+"
_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
# Strings and comments are matched first, so that nothing inside them is taken for the last two.
_UNTIDY = re.compile(rf"(?P<kept>{_STRING}|{_COMMENT})|,(?=(?:\s|{_COMMENT})*+\])|[\xa0\u200b\ufeff]")


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise LoadError(f"{path}: larger than the limit of {MAX_FILE_BYTES} bytes")
    return re.sub(r"\r\n?", "\n", _decode(raw)).removesuffix("\x1a")


def read_config(path: Path) -> Message:
    return parse_config(read_text(path), str(path))


def parse_config(text: str, source: str) -> Message:
    config = model_config_pb2.ModelConfig()
    tidy = _UNTIDY.sub(lambda match: match["kept"] or " ", text)
    try:
        text_format.Parse(tidy, config)
    except text_format.ParseError as error:
        line, column = error.GetLine(), error.GetColumn()
        cause = re.sub(r"^(\d+(:\d+)? : )+", "", str(error))
        raise LoadError(f"{source}:{line}:{column}: {cause}" if line else f"{source}: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{source}: {error}") from None
    return config


def read_labels(path: Path) -> list[str]:
    """One label a line. Blank lines count, because a label's position is its class."""
    return read_text(path).removesuffix("\n").split("\n")


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16", "replace")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252", "replace")
