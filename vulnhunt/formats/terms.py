"""The kinds of string that the findings and ledger formats allow.

The formats were defined in JavaScript, so lengths count UTF-16 code units and "trimmed" follows
that language's idea of white space, which differs from Python's.
"""

import functools
import hashlib
import re
import unicodedata
from collections.abc import Sequence

TEXT_UNITS = 4096
REF_UNITS = 1024

_IGNORABLE = re.compile(
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    "\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3"
    "\U0001d173-\U0001d17a\U000e0000-\U000e0fff]"
)
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_TRIMMED = _SPACES + "\ufeff"
_SURROGATE = re.compile("[\ud800-\udfff]")
_ASCII_INK = re.compile("[!-~]")
_NOT_PLAIN = re.compile("[^ -~]")
_FINGERPRINT = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/@+-]*")
_AGENT = re.compile(r"(?!(?:con|prn|aux|nul|com[1-9]|lpt[1-9])\Z)[a-z0-9][a-z0-9_-]{0,63}")
_BAD_IN_PATH = re.compile(
    r"[\\:]|\A[/~]|//|/\Z|[. ](?:/|\Z)"
    r"|(?:\A|/)(?:con|prn|aux|nul|cloc[k\u212a]\$|conin\$|conout\$|(?:com|lpt)[1-9\xb9\xb2\xb3])"
    r"(?:[./]|\Z)",
    re.ASCII | re.IGNORECASE,
)


def is_prose(value: object) -> bool:
    """Whether `value` is a well-formed string in which a reader would see something."""
    if not isinstance(value, str):
        return False
    if value.isascii():
        return _ASCII_INK.search(value) is not None
    return not _SURROGATE.search(value) and any(
        character not in _SPACES and not _is_hidden(character) for character in value
    )


def is_text(value: object) -> bool:
    """Whether `value` is prose that is trimmed and short enough for the ledger."""
    return isinstance(value, str) and is_prose(value) and _is_trimmed(value) and _fits(value, TEXT_UNITS)


def is_ref(value: object) -> bool:
    """Whether `value` may be part of a coverage id."""
    return (
        isinstance(value, str)
        and _is_clean(value)
        and _fits(value, REF_UNITS)
        and unicodedata.is_normalized("NFC", value)
    )


def is_path(value: object) -> bool:
    """Whether `value` is a relative path that means the same file on every system."""
    return isinstance(value, str) and (_is_short_path if len(value) < 300 else _is_path)(value)


def _is_path(text: str) -> bool:
    return _is_clean(text) and not _BAD_IN_PATH.search(text)


_is_short_path = functools.lru_cache(4096)(_is_path)  # a ledger names each path many times


def is_fingerprint(value: object) -> bool:
    return isinstance(value, str) and _FINGERPRINT.fullmatch(value) is not None


def is_agent(value: object) -> bool:
    return isinstance(value, str) and _AGENT.fullmatch(value) is not None


def visible(text: str) -> str:
    """Return `text` as one line that is safe on a terminal, with hidden characters as escapes."""
    return _NOT_PLAIN.sub(_shown, text)


def one_line(text: str) -> str:
    """Others' text with its white space folded, so that it cannot start a heading of a prompt or a report."""
    return visible(" ".join(text.split()))


def some(names: Sequence[str], most: int) -> str:
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def as_text(text: str) -> str:
    """Return a label for `text` that passes `is_text`. Distinct texts give distinct labels."""
    if is_text(text) and _is_clean(text.replace("\n", " ").replace("\t", " ")):
        return text
    return _as_label(text, TEXT_UNITS)


def as_ref(text: str) -> str:
    """Return a ref for `text` that passes `is_ref`. Distinct texts give distinct refs."""
    return _as_label(text, REF_UNITS)


def _as_label(text: str, limit: int) -> str:
    if _is_clean(text) and _fits(text, limit) and unicodedata.is_normalized("NFC", text):
        return text
    # Every repair loses something, so the hash of the original goes on whenever one was made.
    suffix = "~" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:12]
    label = unicodedata.normalize("NFC", visible(text.strip(_TRIMMED)[:limit]))
    kept = label.encode("utf-16-le")[: 2 * (limit - len(suffix))]
    return kept.decode("utf-16-le", "ignore") + suffix


def _is_hidden(character: str) -> bool:
    return unicodedata.category(character) in {"Cc", "Cf", "Cs", "Zl", "Zp"} or _IGNORABLE.match(character) is not None


def _is_trimmed(text: str) -> bool:
    return bool(text) and text[0] not in _TRIMMED and text[-1] not in _TRIMMED


def _is_clean(text: str) -> bool:
    if not _is_trimmed(text):
        return False
    return text.isprintable() if text.isascii() else not any(map(_is_hidden, set(text)))


def _fits(text: str, limit: int) -> bool:
    return 2 * len(text) <= limit or len(text.encode("utf-16-le")) <= 2 * limit


def _shown(match: re.Match[str]) -> str:
    character = match[0]
    if not _is_hidden(character):
        return character
    code = ord(character)
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
