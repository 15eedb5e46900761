"""A change in the making: it reads like the audit with the change applied, and leaves the audit untouched."""

from typing import Any

from msgspec.structs import replace

from vulnhunt.formats.findings import record_errors
from vulnhunt.formats.ledger import unit_errors
from vulnhunt.method.state.events import Illegal
from vulnhunt.method.state.rows import Audit, Candidate, Change, Ticket, Work
from vulnhunt.method.state.verdicts import record_of


class Draft:
    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self.spec = audit.spec
        self.progress = audit.progress
        self.news: list[str] = []
        self._works: dict[str, Work] = {}
        self._added: dict[str, str] = {}
        self._candidates: dict[str, Candidate] = {}
        self._tickets: dict[str, Ticket] = {}

    def advance(self, **fields: Any) -> None:
        self.progress = replace(self.progress, **fields)

    def work(self, handle: str) -> Work:
        if found := self._works.get(handle) or self.audit.works.get(handle):
            return found
        raise Illegal(f"there is no unit {handle}")

    def works(self) -> list[Work]:
        return list((self.audit.works | self._works).values())

    def handle_of(self, coverage_id: str) -> str | None:
        return self._added.get(coverage_id) or self.audit.handles.get(coverage_id)

    def add(self, work: Work) -> str:
        handle = f"u{len(self.audit.works) + len(self._added) + 1}"
        self._added[work.unit.coverage_id] = handle
        self.put(replace(work, handle=handle))
        return handle

    def candidate(self, fingerprint: str) -> Candidate | None:
        return self._candidates.get(fingerprint) or self.audit.candidates.get(fingerprint)

    def candidates(self) -> list[Candidate]:
        return list((self.audit.candidates | self._candidates).values())

    def put(self, row: Work | Candidate | Ticket) -> None:
        match row:
            case Work():
                self._works[row.handle] = row
            case Candidate():
                self._candidates[row.fingerprint] = row
            case Ticket():
                self._tickets[row.id] = row

    def change(self) -> Change:
        """Validates what changed, so that an invalid ledger is never stored and never drives an assignment."""
        errors = [error for work in self._works.values() for error in unit_errors(work.unit)]
        for candidate in self._candidates.values():
            if candidate.verdict is not None:
                errors += record_errors(record_of(candidate.located, candidate.verdict))
        if errors:
            raise Illegal("; ".join(errors[:5]))
        return Change(
            progress=None if self.progress is self.audit.progress else self.progress,
            works=tuple(self._works.values()),
            candidates=tuple(self._candidates.values()),
            tickets=tuple(self._tickets.values()),
            news=tuple(self.news),
        )
