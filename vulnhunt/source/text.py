"""Bytes to lines. Everything that numbers a line, parsers included, starts from here."""

import codecs
import re
from pathlib import Path

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_SAMPLE_BYTES = 8192


def wide_encoding(data: bytes) -> str | None:
    """The UTF-16 or UTF-32 that `data` is in, by its mark or by where its zero bytes fall."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    sample = data[:_SAMPLE_BYTES]
    for zeros, letters, encoding in ((1, 0, "utf-16-le"), (0, 1, "utf-16-be")):
        if len(sample) >= 4 and sample[zeros::2].count(0) > len(sample) * 0.35 and 0 not in sample[letters::2]:
            return encoding
    return None


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:_SAMPLE_BYTES] and wide_encoding(data) is None


def decode(data: bytes) -> str:
    """Text whose only line ending is a line feed. A form feed or U+2028 ends no line."""
    if encoding := wide_encoding(data):
        text = data.decode(encoding, "replace")
    else:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            # Byte by byte, so that one Latin-1 comment does not garble the UTF-8 around it.
            text = _NOT_UTF8.sub(lambda byte: chr(ord(byte[0]) - 0xDC00), data.decode("utf-8", "surrogateescape"))
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\0", "\ufffd")


def split_lines(text: str) -> tuple[str, ...]:
    return tuple(text.removesuffix("\n").split("\n")) if text else ()


def read_text(path: Path) -> str:
    """What to hand to a parser, so that its line numbers are those of `read_lines`."""
    return decode(path.read_bytes())


def read_lines(path: Path) -> tuple[str, ...]:
    return split_lines(read_text(path))
