"""Two runs side by side, from their folders alone. Absence from a run never means fixed."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from vulnhunt.formats.records import Confirmed, Level, Record, Rejected
from vulnhunt.formats.run import Detail, Earlier, Run
from vulnhunt.formats.units import Unit
from vulnhunt.method.history.moves import Contents, cited_files, hashes_of
from vulnhunt.method.state.ledger import EXAMINED
from vulnhunt.method.state.rows import BUILTIN
from vulnhunt.method.target.weaknesses import class_of

State: TypeAlias = Literal["new", "still_present", "fixed", "disproved", "not_looked_at_again"]


class Compared(Struct, frozen=True, kw_only=True):
    """As the later run has it, or else as the earlier one does."""

    fingerprint: str
    title: str
    severity: Level | None  # None for a lead
    file: str
    line: int
    reason: str = ""
    suppressed: bool = False


class Comparison(Struct, kw_only=True):
    new: list[Compared] = []
    still_present: list[Compared] = []
    fixed: list[Compared] = []
    disproved: list[Compared] = []
    not_looked_at_again: list[Compared] = []


def compare(before: Run, after: Run) -> Comparison:
    comparison = Comparison()
    for state, each in _Sides(before, after).results():
        getattr(comparison, state).append(each)
    return comparison


class _Sides:
    def __init__(self, before: Run, after: Run) -> None:
        self._before, self._after = before, after
        self._then, self._now = ({each.fingerprint: each for each in run.details} for run in (before, after))
        self._hashed = bool(before.files and after.files)
        self._contents = Contents(hashes_of(before.files), hashes_of(after.files))
        self._said = {each.fingerprint: each for each in after.metadata.earlier}
        self._unvalidated = {each.fingerprint for each in after.metadata.unvalidated}
        self._units: dict[tuple[str, str], list[Unit]] = defaultdict(list)
        for unit in after.ledger:
            for path in unit.starting_paths:
                self._units[path, unit.canonical_refs.attack_class].append(unit)

    def results(self) -> Iterator[tuple[State, Compared]]:
        later = {record.fingerprint: record for record in self._after.findings}
        pairs = self._pairs()
        for old in self._before.findings:
            if not isinstance(old, Rejected):
                yield self._result(old, later.pop(pairs.get(old.fingerprint, ""), None))
        # What the earlier run had itself left unsettled is not new, and must not drop out of sight either.
        recorded = {record.fingerprint for record in self._before.findings}
        for each in self._before.metadata.earlier:
            if not each.closed_in and each.fingerprint not in recorded:
                new = later.pop(each.fingerprint, None)
                if new and not isinstance(new, Rejected):
                    yield "still_present", _of_record(new, self._now.get(new.fingerprint))
                else:
                    yield _of_earlier(self._said.get(each.fingerprint, each))
        for record in later.values():
            if not isinstance(record, Rejected):
                yield "new", _of_record(record, self._now.get(record.fingerprint))

    def _pairs(self) -> dict[str, str]:
        """Runs that did not know of each other give a renamed or edited root cause different fingerprints."""
        pairs: dict[str, str] = {}
        for likeness in range(5):
            taken = set(pairs.values())
            groups: dict[Hashable, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
            for side, (run, details) in enumerate(((self._before, self._then), (self._after, self._now))):
                for record in run.findings:
                    key = self._keys(record, details.get(record.fingerprint))[likeness]
                    if key and record.fingerprint not in (taken if side else pairs):
                        groups[key][side].append(record.fingerprint)
            pairs |= {old[0]: new[0] for old, new in groups.values() if len(old) == len(new) == 1}
        return pairs

    def _keys(self, record: Record, detail: Detail | None) -> list[Hashable]:
        sink = record.trace[-1]
        if not self._hashed or detail is None:
            return [record.fingerprint, (sink.file, sink.line), None, None, None]
        # A later run that knew of the earlier one has already said which root causes are the same.
        if record.fingerprint in self._said:
            return [record.fingerprint, None, None, None, None]
        at = detail.anchor
        path = self._contents.renames.get(at.file, at.file)
        moved = path in self._contents.arrived or self._contents.is_gone(path)
        return [
            record.fingerprint,
            (at.family, path, at.symbol, at.statement, at.ordinal),
            (at.family, at.symbol, at.statement) if moved else None,
            (at.family, path, at.statement) if not self._contents.same([at.file]) else None,
            (at.family, path, at.symbol) if not self._contents.same([at.file]) else None,
        ]

    def _result(self, old: Record, new: Record | None) -> tuple[State, Compared]:
        detail = self._then.get(old.fingerprint)
        if new and not isinstance(new, Rejected):
            weaker = isinstance(old, Confirmed) and not isinstance(new, Confirmed)
            reason = "It was confirmed before, and the later run could make only a lead of it." if weaker else ""
            return "still_present", _of_record(new, self._now.get(new.fingerprint), reason)
        changed = self._hashed and not self._contents.same((*cited_files(old), *(detail.reviewed if detail else ())))
        said = self._said.get(old.fingerprint)
        state: State = "not_looked_at_again"
        if said and (said.fate != "fixed" or changed):
            state, reason = _of_earlier(said)[0], said.reason
        elif isinstance(new, Rejected) and changed:
            state, reason = "fixed", f"Its source has changed, and a verifier rejected it: {new.reason}"
        elif isinstance(new, Rejected):
            state, reason = "disproved", f"A verifier rejected it, on source not known to have changed: {new.reason}"
        elif not (reason := self._why_unsettled(old, detail, changed)):
            state, reason = "fixed", "Its source has changed, and the rules that found it no longer match there."
        return state, _of_record(old, detail, reason)

    def _why_unsettled(self, old: Record, detail: Detail | None, changed: bool) -> str:
        """For a later run that says nothing of it. Only fixed rules answer the same question twice."""
        before, after = self._before.metadata, self._after.metadata
        if old.fingerprint in self._unvalidated:
            return "It was a candidate in the later run, but got no verdict."
        if detail is None or not self._hashed:
            return "The later run has no verdict on it, and there are no hashes to show that its source changed."
        if not changed:
            return "Its source has not changed, and the later run has no verdict on it."
        if not (before.model == after.model == BUILTIN and detail.finders):
            return "The later run was not told of it, so its silence shows nothing. Audit again with --prior."
        if before.vulnhunt_version != after.vulnhunt_version:
            return "The two runs had different rules, so silence shows nothing. Audit again with --prior."
        path = self._contents.renames.get(detail.anchor.file, detail.anchor.file)
        units = self._units[path, class_of(detail.anchor.family)]
        if not units or any(unit.status not in EXAMINED or unit.unresolved for unit in units):
            return f"The later run did not examine all of {path} for its class."
        return ""


def _of_record(record: Record, detail: Detail | None, reason: str = "") -> Compared:
    root = record.evidence[0] if detail else record.trace[-1]
    return Compared(
        fingerprint=record.fingerprint,
        title=record.title,
        severity=record.severity.overall_severity if isinstance(record, Confirmed) else None,
        file=root.file,
        line=root.line,
        reason=reason,
        suppressed=bool(detail and detail.triage and detail.triage.suppresses),
    )


def _of_earlier(each: Earlier) -> tuple[State, Compared]:
    return "still_present" if each.fate == "only_a_lead" else each.fate, Compared(
        fingerprint=each.fingerprint,
        title=each.title,
        severity=each.severity,
        file=each.file,
        line=each.line,
        reason=each.reason,
        suppressed=bool(each.triage and each.triage.suppresses),
    )
