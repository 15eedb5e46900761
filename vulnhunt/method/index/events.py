"""What webhooks are told. An event holds no source, and so no title or other text that may quote it."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Literal, TypeAlias, get_args

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.run import Reason
from vulnhunt.method.grouping import grouped
from vulnhunt.method.index.rows import CLOSED, GRADES, Finding, Grade
from vulnhunt.method.target.weaknesses import family_of

Kind: TypeAlias = Literal["findings.new", "findings.fixed", "run.incomplete", "ceiling.reached"]

KINDS: tuple[Kind, ...] = get_args(Kind)
FINDINGS_MAX = 100  # of one event


class Mention(Struct, frozen=True, kw_only=True):
    id: str
    grade: Grade
    cwe: int | None
    family: str
    file: str
    line: int
    reopened: bool


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str  # the same each time that it is sent
    type: Kind
    timestamp: str
    repo: str | None = None
    run_id: str | None = None
    findings: tuple[Mention, ...] = ()
    incomplete_reason: Reason | None = None
    ceiling: Literal["run", "day"] | None = None
    limit_usd: float | None = None


def _id(*parts: object) -> str:
    return f"evt_{hashlib.sha256(repr(parts).encode()).hexdigest()[:24]}"


def of_findings(changed: Iterable[tuple[Finding | None, Finding]], run_id: str | None, at: str) -> Iterator[Event]:
    """`changed` are of one repository, each with what it was. A lead that gets confirmed is new as a finding."""
    kinds = grouped((_kind(old, new), (old, new)) for old, new in changed)
    for kind in KINDS[:2]:
        pairs = sorted(kinds[kind], key=lambda pair: (GRADES.index(pair[1].grade), pair[1].file, pair[1].line))
        for first in range(0, len(pairs), FINDINGS_MAX):
            mentions = tuple(_mention(*pair) for pair in pairs[first : first + FINDINGS_MAX])
            name = _id(kind, run_id or at, mentions[0].id)
            yield Event(id=name, type=kind, timestamp=at, repo=pairs[0][1].repo, run_id=run_id, findings=mentions)


def _kind(old: Finding | None, new: Finding) -> Kind | None:
    if new.state == "open" and (old is None or old.state != "open" or (new.severity and not old.severity)):
        return "findings.new"
    return "findings.fixed" if new.state == "fixed" and old and old.state not in CLOSED else None


def _mention(old: Finding | None, new: Finding) -> Mention:
    return Mention(
        id=new.id,
        grade=new.grade,
        cwe=new.cwe,
        family=family_of(new.cwe or 0),
        file=new.file,
        line=new.line,
        reopened=bool(old and old.state != "open" and new.state == "open"),
    )


def of_ending(repo: str, run_id: str, at: str, reason: Reason | None, limit_usd: float | None) -> Iterator[Event]:
    ended = Event(id=_id(run_id, reason), type="run.incomplete", timestamp=at, repo=repo, run_id=run_id)
    if reason:
        yield replace(ended, incomplete_reason=reason)
    if reason == "cost_ceiling_reached":
        yield replace(ended, id=_id(run_id), type="ceiling.reached", ceiling="run", limit_usd=limit_usd)


def of_daily_ceiling(at: str, limit_usd: float | None) -> Event:
    """One for each day."""
    return Event(id=_id(at[:10]), type="ceiling.reached", timestamp=at, ceiling="day", limit_usd=limit_usd)
