"""What earlier runs knew, judged against today's snapshot by file contents and never by commit."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.method.records import Confirmed, NeedsValidation, Record, Rejected
from vulnhunt.method.run import Anchor, Detail, Run
from vulnhunt.method.state import BUILTIN
from vulnhunt.method.submissions import Claim
from vulnhunt.method.survey import Manifest
from vulnhunt.method.units import PriorStatus, Unit

_GAPS: dict[str, PriorStatus] = {"blocked": "prior_blocked", "out_of_scope": "prior_out_of_scope"}
# Of a unit with several root causes, the first of these that one of them has is the unit's.
_URGENCY: tuple[PriorStatus, ...] = (
    "prior_confirmed_changed_source",
    "prior_confirmed_same_source",
    "prior_needs_validation",
    "prior_rejected_claim_changed",
)


class Cause(Struct, frozen=True, kw_only=True):
    """The latest record of one root cause. One from the original skill has no detail, and no hashes to go by."""

    record: Record
    detail: Detail | None
    same_source: bool
    by_model: bool
    gone: bool = False  # a later run examined its units on changed source, and did not meet it again
    renames: tuple[tuple[str, str], ...] = ()  # its files that now have another name and the same content
    units: tuple[str, ...] = ()  # coverage ids

    @property
    def status(self) -> PriorStatus:
        if isinstance(self.record, Confirmed):
            return "prior_confirmed_same_source" if self.same_source else "prior_confirmed_changed_source"
        return "prior_needs_validation" if isinstance(self.record, NeedsValidation) else "prior_rejected_claim_changed"

    def path(self, old: str) -> str:
        return dict(self.renames).get(old, old)

    def disproof(self, claim: Claim) -> tuple[Record, Detail] | None:
        """The rejection, if this is the very claim that was rejected: the same trace through the same source."""
        if isinstance(self.record, Rejected) and self.detail and self.same_source and not self.renames:
            ends = [(step.file, step.line) for step in (self.record.trace[0], self.record.trace[-1])]
            same_files = {step.file for step in self.record.trace} == {cite.file for cite in claim.trace}
            if same_files and ends == [(cite.file, cite.line) for cite in (claim.trace[0], claim.trace[-1])]:
                return self.record, self.detail
        return None


class Seen(Struct, frozen=True):
    """What was last known of a unit. With `settled`, a model covered exactly today's source."""

    coverage_id: str
    status: PriorStatus
    settled: tuple[str, ...] = ()  # its starting paths then


class History(Struct, frozen=True, kw_only=True, dict=True):
    paths: tuple[str, ...] = ()
    causes: tuple[Cause, ...] = ()
    units: tuple[Seen, ...] = ()

    @property
    def unseen(self) -> PriorStatus:
        return "new" if self.paths else "none"

    @cached_property
    def _by_fingerprint(self) -> Mapping[str, Cause]:
        return {cause.record.fingerprint: cause for cause in self.causes}

    @cached_property
    def anchors(self) -> Mapping[str, Anchor]:
        return {
            cause.record.fingerprint: replace(cause.detail.anchor, file=cause.path(cause.detail.anchor.file))
            for cause in self.causes
            if cause.detail
        }

    def cause(self, fingerprint: str) -> Cause | None:
        return self._by_fingerprint.get(fingerprint)

    def fingerprint_at(self, anchor: Anchor) -> str | None:
        """That of a record with no anchor whose sink is this line."""
        for cause in self.causes:
            sink = cause.record.trace[-1]
            if cause.detail is None and (sink.file, sink.line) == (anchor.file, anchor.line):
                return cause.record.fingerprint
        return None


class _Contents:
    """Compares one earlier run's files with today's."""

    def __init__(self, run: Run, now: Mapping[str, str]) -> None:
        self._then = {file.path: file.sha256 for file in run.files if file.sha256}
        self._now = now
        arrived: dict[str, list[str]] = defaultdict(list)
        for path in now.keys() - self._then.keys():
            arrived[now[path]].append(path)
        left = (path for path in self._then if path not in now)
        self.renames = {path: new[0] for path in left if len(new := arrived.get(self._then[path], [])) == 1}

    def same(self, paths: Iterable[str]) -> bool:
        return all(path in self.renames or self._then.get(path, "?") == self._now.get(path) for path in paths)


def recall(earlier: Sequence[tuple[str, Run]], manifest: Manifest) -> History:
    """Fold earlier runs, oldest first. A run that did not look at something leaves what was known of it."""
    now = {file.path: file.sha256 for file in manifest.files if file.sha256}
    causes: dict[str, Cause] = {}
    seen: dict[str, Seen] = {}
    for _, run in earlier:
        contents = _Contents(run, now)
        looked = {unit.coverage_id for unit in run.ledger if unit.status in ("covered", "candidate")}
        for fingerprint, cause in causes.items():
            if not cause.same_source and cause.units and looked.issuperset(cause.units):
                causes[fingerprint] = replace(cause, gone=run.metadata.model != BUILTIN or not cause.by_model)
        causes |= _causes(run, contents)
        for unit in run.ledger:
            if unit.status in ("covered", "candidate", "blocked") or unit.coverage_id not in seen:
                seen[unit.coverage_id] = _seen(unit, run, contents, causes)
            elif unit.attempts or (unit.status == "deferred" and not seen[unit.coverage_id].status.endswith("_source")):
                seen[unit.coverage_id] = Seen(unit.coverage_id, "prior_deferred")
    return History(paths=tuple(path for path, _ in earlier), causes=tuple(causes.values()), units=tuple(seen.values()))


def _causes(run: Run, contents: _Contents) -> dict[str, Cause]:
    details = {detail.fingerprint: detail for detail in run.details}
    units: dict[str, list[str]] = defaultdict(list)
    for unit in run.ledger:
        for fingerprint in unit.result_fingerprints:
            units[fingerprint].append(unit.coverage_id)
    causes = {}
    for record in run.findings:
        paths = sorted({step.file for step in record.trace} | {each.file for each in record.evidence})
        causes[record.fingerprint] = Cause(
            record=record,
            detail=details.get(record.fingerprint),
            same_source=contents.same(paths),
            by_model=run.metadata.model != BUILTIN,
            renames=tuple((path, contents.renames[path]) for path in paths if path in contents.renames),
            units=tuple(each for each in units[record.fingerprint] if not each.startswith("finding%2F")),
        )
    return causes


def _seen(unit: Unit, run: Run, contents: _Contents, causes: Mapping[str, Cause]) -> Seen:
    if unit.status not in ("covered", "candidate"):
        return Seen(unit.coverage_id, _GAPS.get(unit.status, "prior_deferred"))
    same = contents.same((*unit.starting_paths, *unit.reviewed_paths))
    own = [causes.get(fingerprint) for fingerprint in unit.result_fingerprints]
    statuses = {
        cause.status for cause in own if cause and not (isinstance(cause.record, Rejected) and cause.same_source)
    }
    for status in _URGENCY:
        if status in statuses:
            return Seen(unit.coverage_id, status)
    if unit.unresolved or None in own:
        return Seen(unit.coverage_id, "prior_deferred")
    if not same:
        return Seen(unit.coverage_id, "prior_covered_changed_source")
    # The analyst's rules are a small part of a class, and a quick pass had no second opinion.
    thorough = run.metadata.model != BUILTIN and run.metadata.profile != "quick"
    return Seen(unit.coverage_id, "prior_covered_same_source", unit.starting_paths if thorough else ())
