"""What earlier runs knew, judged against today's snapshot by file contents and never by commit."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from sandbox.interface import Reproduction
from vulnhunt.formats.doubts import NO_INPUT_UNDERSTOOD
from vulnhunt.formats.records import Confirmed, Level, NeedsValidation, Record, Rejected
from vulnhunt.formats.run import BUILTIN, Anchor, Detail, Earlier, Run, Urgency
from vulnhunt.formats.start import Startup
from vulnhunt.formats.units import PriorStatus, Refs, Unit
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.grouping import grouped
from vulnhunt.method.history.moves import Contents, cited_files, hashes_at_base, hashes_of
from vulnhunt.method.history.reuse import Reusable, on_same_source
from vulnhunt.method.priority import urgency_of
from vulnhunt.method.state.rows import AtBase, Recalled
from vulnhunt.method.target.survey import Diff, Manifest
from vulnhunt.method.target.weaknesses import SECRET

CARRIED = "finding/"  # how the surface of a unit begins that exists only to verify an earlier record

_GAPS: dict[str, PriorStatus] = {
    "blocked": "prior_blocked",
    "out_of_scope": "prior_out_of_scope",
    "not_applicable": "prior_out_of_scope",
}
# Of a unit with several root causes, the first of these that one of them has is the unit's.
URGENCY: tuple[PriorStatus, ...] = (
    "prior_confirmed_changed_source",
    "prior_confirmed_same_source",
    "prior_needs_validation",
    "prior_rejected_claim_changed",
)


class Cause(Struct, frozen=True, kw_only=True):
    """The latest record of one root cause. One from the original skill has no detail, and no hashes to go by."""

    record: Record
    detail: Detail | None
    run_id: str
    same_source: bool
    # A confirmation stands until it is rejected or fixed: a run that could make only a lead of it undoes nothing.
    severity: Level | None
    reproduction: Reproduction | None
    by_rules: bool  # the built-in analyst has derived it
    rules: str = ""  # its digest then, if that is known
    dropped: bool = False  # other rules have since looked, and no longer found it
    classes: tuple[str, ...]  # of the units on which it was found
    beside: tuple[str, ...] = ()  # the questions about other dangerous calls that the units of its file had then
    renames: tuple[tuple[str, str], ...] = ()  # its files that now have another name and the same content
    at_base: AtBase | None = None
    closed: Earlier | None = None  # a later run's word that it is fixed or disproved
    closed_on_same_source: bool = False
    decided_on: str = ""  # the `trace_code` that its triage decision had in the last run that showed one
    last_without_code: str = ""  # the last run that recorded it with no `trace_code`

    @property
    def status(self) -> PriorStatus:
        if self.severity:
            return "prior_confirmed_same_source" if self.same_source else "prior_confirmed_changed_source"
        return "prior_rejected_claim_changed" if isinstance(self.record, Rejected) else "prior_needs_validation"

    @property
    def sink(self) -> tuple[str, int]:
        return self.record.trace[-1].file, self.record.trace[-1].line

    @property
    def earlier(self) -> Earlier:
        record = self.record
        root = record.evidence[0] if self.detail else record.trace[-1]
        return Earlier(
            fingerprint=record.fingerprint,
            title=record.title,
            file=root.file,
            line=root.line,
            severity=self.severity,
            recorded_in=self.run_id,
            urgency=None if self.severity else self.urgency,
            cwe=self.detail.cwe if self.detail else None,
            places=record.evidence[1:] if self.detail else (),
        )

    @property
    def urgency(self) -> Urgency | None:
        if not isinstance(self.record, NeedsValidation):
            return None
        detail = self.detail
        return (detail and detail.urgency) or urgency_of(self.record, detail.cwe if detail else None)

    def recalled(self, earlier: Earlier, units: tuple[str, ...]) -> Recalled:
        return Recalled(
            earlier=earlier,
            by_rules=self.by_rules,
            rules=self.rules,
            units=units,
            beside=self.beside,
            at_base=self.at_base,
            closed=self.closed,
            decided_on=self.decided_on,
        )

    def path(self, old: str) -> str:
        return dict(self.renames).get(old, old)

    def disproof(self, claim: Claim) -> tuple[Record, Detail] | None:
        """The rejection, if this is the very claim that was rejected: the same trace through the same source."""
        if isinstance(self.record, Rejected) and self.detail and self.same_source and not self.renames:
            ends = [(step.file, step.line) for step in (self.record.trace[0], self.record.trace[-1])]
            # So today's finder has been served every file that the record cites.
            same_files = set(cited_files(self.record)) == {cite.file for cite in claim.cites}
            same_places = {each.place for each in claim.places} <= {
                (each.file, each.line) for each in self.record.evidence
            }
            if (
                same_files
                and same_places
                and ends == [(cite.file, cite.line) for cite in (claim.trace[0], claim.trace[-1])]
            ):
                return self.record, self.detail
        return None


class Seen(Struct, frozen=True):
    """What was last known of a unit."""

    key: str
    status: PriorStatus
    paths: tuple[str, ...] = ()
    thorough: bool = False  # a model covered it, with a second critic's opinion


class History(Struct, frozen=True, kw_only=True, dict=True):
    paths: tuple[str, ...] = ()
    causes: tuple[Cause, ...] = ()
    units: tuple[Seen, ...] = ()
    unsettled: tuple[Earlier, ...] = ()  # that an earlier run still listed, from a run that is not at hand
    startups: tuple[Startup, ...] = ()  # the latest of each application that started
    reconnaissance: tuple[Reusable, ...] = ()
    edited: dict[str, tuple[str, ...]] = {}  # the files that differ from those of each `Cause.last_without_code`

    @property
    def unseen(self) -> PriorStatus:
        return "new" if self.paths else "none"

    @cached_property
    def by_fingerprint(self) -> Mapping[str, Cause]:
        return {cause.record.fingerprint: cause for cause in self.causes}

    @cached_property
    def _by_key(self) -> Mapping[str, Seen]:
        return {each.key: each for each in self.units}

    @cached_property
    def unanchored(self) -> Mapping[tuple[str, int], str]:
        """The fingerprints of the records that have no anchor, by their sinks."""
        return {cause.sink: cause.record.fingerprint for cause in self.causes if cause.detail is None}

    @cached_property
    def anchors(self) -> Mapping[str, Anchor]:
        return {
            cause.record.fingerprint: replace(cause.detail.anchor, file=cause.path(cause.detail.anchor.file))
            for cause in self.causes
            if cause.detail
        }

    def seen(self, unit: Unit) -> Seen | None:
        refs = unit.canonical_refs
        keys = (_key(refs), _key(replace(refs, lifecycle=None)), *_gap_keys(unit))
        return next(filter(None, map(self._by_key.get, keys)), None)


def _key(refs: Refs) -> str:
    """The subsystem follows from the surface, and is named otherwise by a quick run."""
    return replace(refs, subsystem="").coverage_id


def _gap_keys(unit: Unit) -> Iterator[str]:
    """A scoped run and the original skill divide the source in their own ways, so their gaps go by file."""
    return (f"{unit.canonical_refs.attack_class} in {path}" for path in unit.starting_paths)


def recall(earlier: Sequence[tuple[str, Run]], manifest: Manifest) -> History:
    """Fold earlier runs, oldest first. A run that did not look at something leaves what was known of it."""
    now = hashes_of(manifest.files)
    hashes: dict[str, dict[str, str]] = {}  # by run id
    causes: dict[str, Cause] = {}
    seen: dict[str, Seen] = {}
    listed: dict[str, Earlier] = {}
    base = _Base(manifest)
    for _, run in earlier:
        then = hashes[run.metadata.run_id] = hashes_of(run.files)
        contents, saw_base = Contents(then, now), _saw_base(then, manifest.diff)
        listed |= {each.fingerprint: each for each in run.metadata.earlier}
        for key, new in causes_of(run, contents).items():
            causes[key] = _inherit(new, causes[key], hashes) if key in causes else new
            if saw_base and base.hears(then, new.record):
                code = new.detail.anchor.trace_code if new.detail else ""
                known = AtBase(new.severity, new.record.trace[0].scope, code, len(new.record.evidence))
                at_base = None if isinstance(new.record, Rejected) else known
                causes[key] = replace(causes[key], at_base=at_base)
        for each in run.metadata.earlier:
            if each.triage and each.triage.trace_code and (cause := causes.get(each.fingerprint)):
                causes[each.fingerprint] = replace(cause, decided_on=each.triage.trace_code)
            if each.basis == "other_rules" and (cause := causes.get(each.fingerprint)):
                causes[each.fingerprint] = replace(cause, dropped=True)
            if each.closed_in == run.metadata.run_id and (cause := causes.get(each.fingerprint)):
                same = contents.same(cited_files(cause.record))
                at_base = None if saw_base and base.hears(then, cause.record) else cause.at_base
                causes[each.fingerprint] = replace(cause, closed=each, closed_on_same_source=same, at_base=at_base)
        for unit in run.ledger:
            _note(seen, unit, run, contents, causes)
    return History(
        paths=tuple(path for path, _ in earlier),
        causes=tuple(causes.values()),
        units=tuple(seen.values()),
        startups=tuple(
            {each.application: each for _, run in earlier for each in run.metadata.startups if each.answer}.values()
        ),
        unsettled=tuple(each for key, each in listed.items() if key not in causes and not each.closed_in),
        reconnaissance=tuple(on_same_source([run for _, run in earlier], manifest)),
        edited={
            run_id: tuple(path for path in now if hashes[run_id].get(path) != now[path])
            for run_id in sorted({cause.last_without_code for cause in causes.values()} - {""})
        },
    )


class _Base:
    """Another change from the same base may have edited a finding's files. Its run must not overrule the base's."""

    def __init__(self, manifest: Manifest) -> None:
        self._hashes = hashes_at_base(manifest)
        self._seen: dict[str, list[str]] = {}  # for each finding that was seen as the base has it, its files

    def hears(self, then: Mapping[str, str], record: Record) -> bool:
        """Whether the word of a run with these hashes counts. Runs must be asked about oldest first."""
        paths = [*cited_files(record), *self._seen.get(record.fingerprint, ())]
        if is_same := all(then.get(path) == self._hashes.get(path) for path in paths):
            self._seen[record.fingerprint] = cited_files(record)
        return is_same or record.fingerprint not in self._seen


def _saw_base(then: Mapping[str, str], diff: Diff | None) -> bool:
    """Whether a run with these hashes had every file that today's change touches as the base has it."""
    if diff is None or not then:
        return False
    return all(then.get(path, "") == sha256 for path, sha256 in diff.before) and then.keys() >= set(diff.deleted)


def causes_of(run: Run, contents: Contents) -> dict[str, Cause]:
    """What one run knew, by fingerprint. `contents` compares its files with today's."""
    metadata, causes = run.metadata, {}
    details = {detail.fingerprint: detail for detail in run.details}
    weakened = {each.fingerprint: each.severity for each in metadata.earlier if each.fate == "only_a_lead"}
    hosts = grouped((fingerprint, unit) for unit in run.ledger for fingerprint in unit.result_fingerprints)
    doubts = grouped(
        (path, why)
        for unit in run.ledger
        for why in unit.unresolved
        if why.startswith(NO_INPUT_UNDERSTOOD)
        for path in unit.starting_paths
    )
    for record in run.findings:
        detail, paths = details.get(record.fingerprint), cited_files(record)
        # A verifier can be a finder too, and may be a model.
        hunted = detail is not None and any(finder.startswith("hunter") for finder in detail.finders)
        proved = isinstance(record, Confirmed)
        causes[record.fingerprint] = Cause(
            record=record,
            detail=detail,
            run_id=metadata.run_id,
            # A guard that made a verifier reject a claim is often in a file that the claim does not cite.
            same_source=contents.same((*paths, *(detail.reviewed if detail else ()))),
            severity=record.level or weakened.get(record.fingerprint),
            reproduction=detail.reproduction if detail else None,
            by_rules=(hunted and metadata.model == BUILTIN) or (proved and metadata.verifier_model == BUILTIN),
            rules=metadata.rules,
            classes=tuple(sorted({unit.canonical_refs.attack_class for unit in hosts[record.fingerprint]})),
            beside=tuple(sorted(set(doubts[record.evidence[0].file]))),
            renames=tuple((path, contents.renames[path]) for path in paths if path in contents.renames),
            decided_on=detail.triage.trace_code if detail and detail.triage else "",
            last_without_code=metadata.run_id * bool(detail and _lacks_code(detail.anchor)),
        )
    return causes


def _lacks_code(anchor: Anchor) -> bool:
    return not anchor.trace_code and anchor.family != SECRET


def _inherit(new: Cause, old: Cause, hashes: Mapping[str, Mapping[str, str]]) -> Cause:
    new = replace(new, reproduction=new.reproduction or old.reproduction, at_base=old.at_base)
    new = replace(
        new,
        decided_on=new.decided_on or old.decided_on,
        last_without_code=new.last_without_code or old.last_without_code,
    )
    # That rules matched once says nothing of source that has been edited since, where only a model found it.
    edited = any(hashes[old.run_id].get(path) != hashes[new.run_id].get(path) for path in cited_files(old.record))
    return new if new.by_rules or edited else replace(new, by_rules=old.by_rules, rules=old.rules)


def _note(seen: dict[str, Seen], unit: Unit, run: Run, contents: Contents, causes: Mapping[str, Cause]) -> None:
    key, status = _key(unit.canonical_refs), _status(unit, contents, causes)
    old = seen.get(key)
    if unit.status in ("covered", "candidate", "blocked") or unit.attempts or old is None:
        # The analyst's rules are a small part of a class, and a quick pass had no second opinion.
        thorough = run.metadata.model != BUILTIN and run.metadata.profile != "quick"
        new = Seen(key, status, unit.starting_paths, thorough)
        seen[key] = old if old and old == replace(new, thorough=True) else new
    elif unit.status == "deferred" and old.status == "prior_out_of_scope":
        seen[key] = Seen(key, status)
    for each in _gap_keys(unit) if unit.status == "out_of_scope" or not run.files else ():
        if unit.status in ("out_of_scope", "deferred", "blocked"):
            seen[each] = Seen(each, status)


def _status(unit: Unit, contents: Contents, causes: Mapping[str, Cause]) -> PriorStatus:
    if unit.status not in ("covered", "candidate"):
        return _GAPS.get(unit.status, "prior_deferred")
    own = [causes.get(fingerprint) for fingerprint in unit.result_fingerprints]
    statuses = {
        cause.status for cause in own if cause and not (isinstance(cause.record, Rejected) and cause.same_source)
    }
    for status in URGENCY:
        if status in statuses:
            return status
    if unit.unresolved or None in own:
        return "prior_deferred"
    same = contents.same((*unit.starting_paths, *unit.reviewed_paths))
    return "prior_covered_same_source" if same else "prior_covered_changed_source"
