"""Two runs side by side, from their folders alone. Whether something is fixed is for `outcomes` to say."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.records import Level, Rejected
from vulnhunt.formats.run import BUILTIN, Basis, Detail, Earlier, Run, Urgency
from vulnhunt.method.grouping import grouped
from vulnhunt.method.history.moves import Contents, hashes_of
from vulnhunt.method.history.outcomes import outcome
from vulnhunt.method.history.recall import Cause, History, causes_of
from vulnhunt.method.state.rows import Recalled
from vulnhunt.method.target.fingerprints import recognise
from vulnhunt.method.target.lines import is_under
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
    urgency: Urgency | None = None  # of a lead


class Result(Compared, frozen=True, kw_only=True):
    state: State
    basis: Basis | None


def compare(before: Run, after: Run) -> list[Result]:
    return list(_Sides(before, after).results())


class _Sides:
    def __init__(self, before: Run, after: Run) -> None:
        self._before, self._later = before.metadata, after.metadata
        self._hashed = bool(before.files and after.files)
        self._contents = Contents(hashes_of(before.files), hashes_of(after.files))
        self._unread = [file.path.rstrip("/") for file in after.files if not file.sha256]
        self._then, self._now = (causes_of(run, self._contents) for run in (before, after))
        self._said = {each.fingerprint: each for each in after.metadata.earlier}
        self._units = {unit.coverage_id: unit for unit in after.ledger}
        self._holders = grouped((path, unit) for unit in after.ledger for path in unit.starting_paths)

    def results(self) -> Iterator[Result]:
        unmatched, pairs = dict(self._now), self._pairs()
        for key, old in self._then.items():
            if not isinstance(old.record, Rejected):
                yield self._result(old, unmatched.pop(pairs.get(key, ""), None))
        # What the earlier run had itself left unsettled is not new, and must not drop out of sight either.
        for each in self._before.earlier:
            if not each.closed_in and each.fingerprint not in self._then:
                new = unmatched.pop(each.fingerprint, None)
                if new and not isinstance(new.record, Rejected):
                    yield _reported("still_present", new)
                else:
                    said = self._said.get(each.fingerprint, each)
                    yield _result(said, said)
        yield from (_reported("new", new) for new in unmatched.values() if not isinstance(new.record, Rejected))

    def _pairs(self) -> dict[str, str]:
        """Runs that did not know of each other give a renamed or edited root cause different fingerprints."""
        # A later run that knew of the earlier one has already said which root causes are the same.
        lost = [old for key, old in self._then.items() if key not in self._now and key not in self._said]
        known = History(causes=tuple(lost))
        # Where its source has not changed, an earlier statement is still there, and so has not become another.
        standing = frozenset(old.detail.anchor.statement for old in lost if old.detail and old.same_source)
        fresh = {key: new for key, new in self._now.items() if key not in self._then}
        heirs = grouped((self._recognise(new, known, standing), key) for key, new in fresh.items())
        return {key: key for key in self._now} | {old: new[0] for old, new in heirs.items() if old and len(new) == 1}

    def _recognise(self, new: Cause, known: History, standing: frozenset[str]) -> str | None:
        if new.detail is None or not self._hashed:
            return next((old.record.fingerprint for old in known.causes if old.sink == new.sink), None)
        at, contents = new.detail.anchor, self._contents

        def exists(path: str, symbol: str) -> bool:
            """Only the source could tell for an edited file, so it may have lost any symbol but this one."""
            return not contents.is_gone(path) and (path != at.file or symbol == at.symbol or contents.same([path]))

        return recognise(at, standing, known.anchors, exists)

    def _result(self, old: Cause, new: Cause | None) -> Result:
        judged = outcome(self._recalled(old), self._later, new.record if new else None, self._units)
        if new and not isinstance(new.record, Rejected):
            return _reported("still_present", new, judged)
        assert judged, "only a finding or a lead reports it again"
        # A later run that knew of it had its source to look at, and has applied the same rule to more evidence.
        if (said := self._said.get(old.record.fingerprint)) and not self._is_in_doubt(said, old, new):
            judged = replace(judged, fate=said.fate, basis=said.basis, reason=said.reason)
        elif judged.basis == "may_stand" and not old.same_source:
            judged = replace(judged, reason=f"{judged.reason} The later run was not told of it: audit with --prior.")
        return _result(judged, old.detail)

    def _is_in_doubt(self, said: Earlier, old: Cause, new: Cause | None) -> bool:
        """A fix takes a change between these two runs, and format 1 did not ask whose rules had fallen silent."""
        by_unknown_rules = self._later.model == BUILTIN and not self._later.rules and new is None
        unchanged = old.same_source or not self._hashed
        return said.fate == "fixed" and (unchanged or (by_unknown_rules and said.closed_in == self._later.run_id))

    def _recalled(self, old: Cause) -> Recalled:
        """As the later run would have recalled it, as far as hashes can tell."""
        path = old.path(old.earlier.file)
        # Hashes cannot follow a file that was renamed and edited. The same rules find it again, where a model may not.
        gone = self._contents.is_gone(path) and not any(is_under(path, each) for each in self._unread)
        deleted = gone and self._later.model == BUILTIN
        units = [unit for each in (self._contents.arrived if deleted else [path]) for unit in self._holders[each]]
        if old.detail:
            units = [unit for unit in units if unit.canonical_refs.attack_class == class_of(old.detail.anchor.family)]
        earlier = replace(old.earlier, in_scope=all(unit.status != "out_of_scope" for unit in units))
        recalled = old.recalled(earlier, tuple(unit.coverage_id for unit in units))
        if old.detail is None or not self._hashed:
            return recalled
        return replace(recalled, source="deleted" if deleted else "same" if old.same_source else "changed")


def _reported(state: State, new: Cause, judged: Earlier | None = None) -> Result:
    shown = replace(new.earlier, basis=judged.basis, reason=judged.reason) if judged else new.earlier
    return replace(_result(shown, new.detail), state=state, severity=new.record.level, urgency=new.urgency)


def _result(each: Earlier, decided: Detail | Earlier | None) -> Result:
    return Result(
        state="still_present" if each.fate == "only_a_lead" else each.fate,
        basis=each.basis,
        fingerprint=each.fingerprint,
        title=each.title,
        severity=each.severity,
        file=each.file,
        line=each.line,
        reason=each.reason,
        urgency=each.urgency,
        suppressed=bool(decided and decided.triage and decided.triage.suppresses),
    )
