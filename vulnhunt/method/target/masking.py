"""Keeping the secrets found in source out of all that is stored or shown."""

import json
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeVar, cast

from msgspec import Struct, structs

from vulnhunt.method.target.fingerprints import LITERAL
from vulnhunt.method.target.lines import Texts
from vulnhunt.method.target.survey import Secret

MASK = "[masked]"
T = TypeVar("T")

# Names and hashes that other things refer to. A reproduction is refused, not masked, if it holds a secret.
_VERBATIM = frozenset(
    {
        *("file", "file_name", "path", "paths", "files", "valuable", "reviewed_paths", "artifact", "replaced"),
        *("symbol", "attack_class", "domain", "unit", "units", "facts", "kind", "status", "agent_id"),
        *("reproduction", "command", "input_sha256", "file_sha256", "snapshot", "toolchain", "ending"),
        *("score", "overall_severity", "access", "ground", "rests_on", "merge"),
    }
)
_LEAD_IN_CHARS = 6
_ASSIGNED = re.compile(r"[=:]\s*(\S.*?)[\s,;]*$")
_WITHIN = re.compile(r"://[^\s:/@]*:([^\s/]+)@|(?:password|pwd)=([^\s;&]+)", re.IGNORECASE)

# Masked at every turn, one of these would spoil the text, and the gaps would give it away.
_ORDINARY = frozenset(
    """
    admin administrator root user username guest test testing demo default pass passwd password secret token login
    local localhost development production debug postgres mysql mongo redis database server example cancelled masked
    cookie session header request response
    """.split()  # noqa: SIM905
)
_WORD_CHARS_MIN = 4
_CUE = r"(?:pass(?:word|wd|phrase)?|pwd|secret|credential|(?:log|sign)s?[ -]?in)s?\b"
_CUE_BEFORE = re.compile(
    rf"{_CUE}(?:[^.\n]{{0,40}}(?:[\"'`:=/(]|\b(?:is|was|to|of|as|with|value) ))? ?\Z", re.IGNORECASE
)
_CUE_AFTER = re.compile(rf"[\"'`]? (?:is|as|for) [^.\n]{{0,30}}{_CUE}", re.IGNORECASE)


def _distinctive(value: str) -> bool:
    """Whether it can be replaced even inside other words. Any other value is replaced as a whole word."""
    return len(value) >= 8 and not (value.isalpha() and value.isascii() and len(value) < 14)


class Masker:
    """Immutable. Each method that adds secrets returns a new one."""

    def __init__(
        self, replacements: Mapping[str, str] | None = None, words: Iterable[str] = (), ordinary: Set[str] = _ORDINARY
    ) -> None:
        self._replacements, self._words, self._ordinary = dict(replacements or {}), frozenset(words), ordinary
        self._pattern = re.compile(_any_of(self._replacements)) if self._replacements else None
        whole = rf"(?:(?<!\w)|(?<=\\[nt]))(?:{_any_of(self._words)})(?!\w)"
        self._word = re.compile(whole, re.IGNORECASE) if self._words else None

    @classmethod
    def among(cls, paths: Iterable[str]) -> "Masker":
        """With no secret yet, for a target whose paths hold words that are ordinary there, such as its own name."""
        return cls(ordinary=_ORDINARY | {word for path in paths for word in re.findall("[a-z]+", path.lower())})

    def with_secrets(self, secrets: Iterable[Secret], lines: Texts) -> "Masker":
        """Adds what the survey found. `lines` holds the files that the secrets are in."""
        return self._with((lines[each.path][each.line - 1], each.start, each.end) for each in secrets)

    def with_claimed(self, claimed_lines: Iterable[str]) -> "Masker":
        """Adds the values on lines where an agent says that a secret stands."""
        spans = []
        for line in claimed_lines:
            quoted = [found for found in LITERAL.finditer(line[:2000]) if not _is_key(line, found.end())]
            spans += [(line, found.start() + 1, found.end() - 1) for found in quoted]
            if not quoted and (assigned := _ASSIGNED.search(line[:2000])):
                spans.append((line, *assigned.span(1)))
            inner = (found for each in quoted for found in _WITHIN.finditer(line, each.start() + 1, each.end() - 1))
            spans += [(line, *found.span(found.lastindex or 0)) for found in inner]
        return self._with(spans) if spans else self

    def _with(self, spans: Iterable[tuple[str, int, int]]) -> "Masker":
        replacements, words = dict(self._replacements), set(self._words)
        for line, start, end in spans:
            if value := line[start:end]:
                lead_in = "" if _distinctive(value) else line[max(0, start - _LEAD_IN_CHARS) : start]
                replacements[lead_in + value] = lead_in + MASK
                replacements[json.dumps(lead_in + value)[1:-1]] = json.dumps(lead_in)[1:-1] + MASK
                if not _distinctive(value):
                    words.add(value)
        return Masker(replacements, words, self._ordinary)

    def text(self, text: str) -> str:
        if self._pattern is None:
            return text
        text = self._pattern.sub(lambda found: self._replacements[found[0]], text)
        return self._word.sub(self._masked_word, text) if self._word else text

    def _masked_word(self, found: re.Match[str]) -> str:
        """An ordinary word is masked only where the text around it calls it a password."""
        word, text, (start, end) = found[0], found.string, found.span()
        if text.startswith(MASK, start - 1):
            return word
        if not self._is_ordinary(word):
            return MASK
        called = _CUE_BEFORE.search(text, max(0, start - 70), start) or _CUE_AFTER.match(text, end)
        return MASK if called and word in self._words else word

    def _is_ordinary(self, word: str) -> bool:
        return len(word) < _WORD_CHARS_MIN or word.lower() in self._ordinary

    def holds_distinctive(self, text: str) -> bool:
        """For code, which cannot be masked and still run. A short secret counts only where it is a whole value."""
        found = self._pattern.findall(text) if self._pattern else ()
        rare = [word for word in self._words if len(word) > 5 and not (word.isdigit() or self._is_ordinary(word))]
        as_value = rare and re.search(rf"""(?m)(?:^|["'=:])(?:{_any_of(rare)})(?:["'&@\\\s]|$)""", text)
        return bool(as_value) or any(self._replacements[needle] == MASK for needle in found)

    def struct(self, value: T) -> T:
        """A copy with every piece of prose in it masked."""
        return value if self._pattern is None else cast(T, self._walk(value))

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str):
            # The mask can be longer than a short secret, and no field may outgrow its stated limit.
            masked, limit = self.text(value), max(len(value), 200)
            return masked if len(masked) <= limit else masked[:limit].rstrip()
        if isinstance(value, tuple):
            return tuple(map(self._walk, value))
        if isinstance(value, Struct):
            prose = (name for name in value.__struct_fields__ if name not in _VERBATIM)
            return structs.replace(value, **{name: self._walk(getattr(value, name)) for name in prose})
        return value


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=lambda each: (-len(each), each))))


def _is_key(line: str, end: int) -> bool:
    return re.match(r"\s*(:|\]\s*=|=)", line[end : end + 20]) is not None
