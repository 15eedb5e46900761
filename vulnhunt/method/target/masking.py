"""Keeping the secrets found in source out of all that is stored or shown."""

import json
import re
from collections.abc import Iterable, Mapping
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
    }
)
_LEAD_IN_CHARS = 6
_ASSIGNED = re.compile(r"[=:]\s*(\S.*?)[\s,;]*$")


def _distinctive(value: str) -> bool:
    """Whether it can be replaced wherever it stands. A password like `admin` is also a word in paths and code."""
    return len(value) >= 8 and not (value.isalpha() and value.isascii() and len(value) < 14)


class Masker:
    """Immutable. Each method that adds secrets returns a new one."""

    def __init__(self, replacements: Mapping[str, str] | None = None) -> None:
        self._replacements = dict(replacements or {})
        needles = sorted(self._replacements, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, needles))) if needles else None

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
        return self._with(spans) if spans else self

    def _with(self, spans: Iterable[tuple[str, int, int]]) -> "Masker":
        replacements = dict(self._replacements)
        for line, start, end in spans:
            if value := line[start:end]:
                lead_in = "" if _distinctive(value) else line[max(0, start - _LEAD_IN_CHARS) : start]
                replacements[lead_in + value] = lead_in + MASK
                replacements[json.dumps(lead_in + value)[1:-1]] = json.dumps(lead_in)[1:-1] + MASK
        return Masker(replacements)

    def text(self, text: str) -> str:
        if self._pattern is None:
            return text
        return self._pattern.sub(lambda found: self._replacements[found[0]], text)

    def holds_distinctive(self, text: str) -> bool:
        found = self._pattern.findall(text) if self._pattern else ()
        return any(self._replacements[needle] == MASK for needle in found)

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


def _is_key(line: str, end: int) -> bool:
    return re.match(r"\s*(:|\]\s*=|=)", line[end : end + 20]) is not None
