"""How history shapes today's plan: what rests, what goes first, and which records are checked again."""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.formats.records import Confirmed, Evidence, Rejected
from vulnhunt.formats.run import BUILTIN
from vulnhunt.method.contract.assignments import Pointer
from vulnhunt.method.contract.submissions import Cite, Claim
from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.method.history import moves, triage
from vulnhunt.method.history.locating import locate
from vulnhunt.method.history.outcomes import resting_on
from vulnhunt.method.history.recall import CARRIED, URGENCY, Cause, History
from vulnhunt.method.planning.planner import HISTORY, TIER, Planner, reranked
from vulnhunt.method.planning.surfaces import Surface
from vulnhunt.method.state import ledger
from vulnhunt.method.state.rows import Candidate, Located, Recalled, Spec, Work
from vulnhunt.method.target.fingerprints import anchor_at
from vulnhunt.method.target.lines import Lines, Texts, is_under
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Range
from vulnhunt.method.target.weaknesses import UNKNOWN_CWE, class_of, family_of

UNCHANGED = "An earlier run covered it, and its source has not changed."
_ONLY_TO_VERIFY = "This unit exists to verify an earlier finding again; the source around it belongs to other units."


def with_history(works: Sequence[Work], history: History, spec: Spec) -> Iterator[Work]:
    # The analyst costs nothing, and what a change reaches has changed even if its own file has not.
    may_rest = spec.profile != "deep" and spec.model != BUILTIN and not spec.diff
    for work in works:
        before = history.seen(work.unit)
        status = before.status if before else history.unseen
        if before and status == "prior_covered_same_source" and before.paths != work.unit.starting_paths:
            status = "prior_covered_changed_source"
        work = replace(work, unit=replace(work.unit, prior_status=status))
        if work.unit.status != "planned" or status == "none":
            yield work
        elif status != "prior_covered_same_source":
            yield reranked(work, HISTORY, 0)
        elif before and before.thorough and may_rest:
            yield ledger.defer(work, "unchanged", UNCHANGED)
        else:
            yield reranked(work, TIER, 2)


def files_cited(history: History, target: Target) -> set[str]:
    moved = ((cause, _moves(cause, target)) for cause in history.causes)
    return {renamed.get(path, path) for cause, renamed in moved for path in moves.cited_files(cause.record)}


def _moves(cause: Cause, target: Target) -> dict[str, str]:
    return moves.moves(cause.record, cause.detail, target, dict(cause.renames))


class Carrier:
    """Works the earlier findings and leads into a plan. `text` holds those of `files_cited` that can be read."""

    def __init__(self, history: History, planner: Planner, text: Texts, masker: Masker, plan: Sequence[Work]) -> None:
        self._history, self._planner, self._text, self._masker = history, planner, text, masker
        self._target, self._spec = planner.target, planner.spec
        self._works = {work.unit.coverage_id: work for work in plan}
        current = (work for work in plan if work.unit.status in ("planned", "deferred"))
        self._by_path = grouped((path, work) for work in current for path in work.unit.starting_paths)
        self.candidates: list[Candidate] = []
        self.recalled = [
            Recalled(earlier=resting_on("run_not_at_hand", replace(each, in_scope=False))) for each in history.unsettled
        ]
        for cause in history.causes:
            if not isinstance(cause.record, Rejected):
                self._recall(cause)
            elif cause.closed and cause.same_source:
                self.recalled.append(Recalled(earlier=cause.closed))

    @property
    def works(self) -> list[Work]:
        return list(self._works.values())

    def _recall(self, cause: Cause) -> None:
        root, renamed = cause.earlier, _moves(cause, self._target)
        path = renamed.get(root.file, root.file)
        lines = self._text.get(path, ())
        line = root.line if root.line <= len(lines) else None
        if cause.detail and not cause.same_source:
            line = moves.root_cause_now(replace(cause.detail.anchor, file=path), lines, self._target)
        if cause.closed and not cause.same_source and (line is None or cause.closed_on_same_source):
            self.recalled.append(Recalled(earlier=cause.closed))
            return
        others = self._other_places(cause, renamed)
        place = Range(path, line, line) if line else self._former_place(cause, path)
        every = [place, *(Range(each.file, each.line, each.line) for each in others)]
        for old in root.places if not cause.same_source else ():  # one may have been rewritten, and still be wrong
            if len(others) < len(root.places) and self._target.has(now := renamed.get(old.file, old.file)):
                every.append(self._target.whole(now))
        hosts = distinct(host for each in every for host in self._revisit(cause, each))
        if others and not line:  # it is not fixed while one of its places stands
            place, others = every[1], others[1:]
            path, line, lines = place.path, place.first, self._text[place.path]
        claim = self._claim(cause, place, renamed, others) if line else None
        if claim and self._goes_to_a_verifier(cause):
            self._carry(cause, claim, hosts)
        family, symbols = family_of(_cwe(cause)), self._target.symbols(path)
        earlier = replace(
            root,
            title=self._masker.text(root.title[:200]),
            file=path,
            line=place.first,
            code=anchor_at(path, line, family, lines, symbols)[0].code if line else "",
            trace_code=triage.whole_code(self._locate(claim)) if claim else "",
            in_scope=any(map(self._planner.scope.touches, every)) and not self._spec.domain,
            places=others,
        )
        recalled = cause.recalled(earlier, hosts)
        if claim and cause.last_without_code:
            recalled = replace(recalled, undisturbed=self._is_undisturbed(cause, claim))
        if cause.detail and line:
            recalled = replace(recalled, source="same" if cause.same_source else "changed")
        elif cause.detail and lines:
            recalled = replace(recalled, source="rewritten")
        elif cause.detail and not self._is_unreadable(path):
            recalled = replace(recalled, source="deleted")
        self.recalled.append(recalled)

    def _other_places(self, cause: Cause, renamed: Mapping[str, str]) -> tuple[Evidence, ...]:
        if cause.detail and not cause.same_source:
            return tuple(moves.places_now(cause.record, cause.detail, renamed, self._text))
        places = (replace(each, file=renamed.get(each.file, each.file)) for each in cause.earlier.places)
        return tuple(each for each in places if each.line <= len(self._text.get(each.file, ())))

    def _locate(self, claim: Claim) -> Located:
        return locate(claim, self._text, self._target, self._history, self._masker)

    def _is_undisturbed(self, cause: Cause, claim: Claim) -> bool:
        """With no hash of its functions to go by: their files are as they were, or a diff shows what differs."""
        used, diff = triage.rests_on(claim, self._target), self._target.manifest.diff
        edited = set(self._history.edited.get(cause.last_without_code, ()))
        if diff and cause.at_base and not cause.at_base.trace_code:
            touched = Lines((*diff.changed, *self._target.survey.rebound))
            if not any(touched.touches(each.range) for each in used):
                edited -= dict(diff.before).keys()
        return edited.isdisjoint(each.range.path for each in used)

    def _former_place(self, cause: Cause, path: str) -> Range:
        """Of a root cause whose statement is gone: its symbol, or else its file."""
        name = cause.detail.anchor.symbol if cause.detail else ""
        whole = self._target.whole(path) if self._target.has(path) else Range(path, 1, 1)
        return next((each.range for each in self._target.symbols(path) if each.name == name), whole)

    def _is_unreadable(self, path: str) -> bool:
        return any(file.skipped and is_under(path, file.path.rstrip("/")) for file in self._target.manifest.files)

    def _revisit(self, cause: Cause, place: Range) -> tuple[str, ...]:
        """The units that hold the root cause. They are current work, whatever was known under their own ids."""
        wanted = {*cause.classes, class_of(family_of(_cwe(cause)))}
        touched = Lines([place]).touches
        holders = [work for work in self._by_path[place.path] if any(map(touched, work.ranges))]
        hosts = [work for work in holders if work.unit.canonical_refs.attack_class in wanted] or holders
        for key in (ids := tuple(work.unit.coverage_id for work in hosts)):
            work = self._works[key]
            if work.excuse == "unchanged" and cause.same_source:
                continue
            status = next(each for each in URGENCY if each in (cause.status, work.unit.prior_status))
            work = reranked(reranked(ledger.plan_again(work, 1), TIER, 1), HISTORY, 0)
            self._works[key] = replace(work, unit=replace(work.unit, prior_status=status))
        return ids

    def _goes_to_a_verifier(self, cause: Cause) -> bool:
        if self._spec.domain:
            return False
        if cause.dropped and self._spec.verifier_model != BUILTIN:
            return True  # no rule raises it any more, and nothing but a verdict can settle it
        if cause.by_rules and self._spec.model == BUILTIN:
            # The analyst finds its own again for nothing, and its verifier could not say that one is gone.
            return cause.same_source and isinstance(cause.record, Confirmed)
        if cause.by_rules and not isinstance(cause.record, Confirmed):
            # Its leads reach a model's hunters as hints. As candidates, a few dozen would leave no budget to hunt.
            return False
        # A hunter's silence would settle nothing, so what still stands in changed source gets a verdict too.
        return cause.same_source or cause.detail is None or self._spec.verifier_model != BUILTIN

    def _claim(self, cause: Cause, root: Range, renamed: Mapping[str, str], others: Sequence[Evidence]) -> Claim:
        """The record as a claim on today's source, less the steps that are no longer there."""

        def cite(path: str, line: int, description: str) -> Cite:
            return Cite(path, line, self._text[path][line - 1].strip()[:200] or "(blank)", description[:2000])

        record, detail, steps = cause.record, cause.detail, []
        for step in record.trace:
            lines = self._text.get(path := renamed.get(step.file, step.file), ())
            now = moves.step_now(step, path, detail, lines, self._target) if detail and not cause.same_source else step
            if now and now.line <= len(lines):
                steps.append(cite(path, now.line, step.description))
        why = record.root_cause if isinstance(record, Confirmed) else record.claimed_root_cause
        root_cause, unknown = cite(root.path, root.first, why), "Not stated by the earlier record."
        trace = distinct(steps) or (root_cause,)
        return Claim(
            title=record.title[:200],
            description=record.description[:8000],
            cwe=_cwe(cause),
            attacker=detail.attacker if detail else unknown,
            affected=detail.affected if detail else unknown,
            root_cause=root_cause,
            trace=trace if len(trace) <= 40 else (*trace[:39], trace[-1]),
            places=tuple(cite(each.file, each.line, each.description) for each in others),
        )

    def _carry(self, cause: Cause, claim: Claim, hosts: Sequence[str]) -> None:
        fingerprint = cause.record.fingerprint
        surface = Surface(
            ref=f"{CARRIED}{fingerprint}",
            label=f"earlier finding {fingerprint}",
            ranges=distinct(Range(cite.file, cite.line, cite.line) for cite in claim.cites),
            classes=(class_of(family_of(claim.cwe)),),
        )
        work = next(self._planner.units_for(surface, ""))
        if work.unit.status == "planned":
            work = replace(work, unit=replace(work.unit, prior_status=cause.status))
            self._works[work.unit.coverage_id] = ledger.defer(work, "carried", _ONLY_TO_VERIFY)
            located = replace(self._locate(claim), fingerprint=fingerprint, prior_status=cause.status, disproved=None)
            units = (work.unit.coverage_id, *hosts)
            self.candidates.append(Candidate(located=located, units=units, artifacts=_reproduction(cause)))


def to_skip(history: History, candidates: Sequence[Candidate]) -> list[Pointer]:
    """Root causes that hunters need not report: today's, and claims that were rejected on this same source."""
    known = [
        Pointer(cite.file, cite.line, f"{each.located.claim.title} (attacker: {each.located.claim.attacker})")
        for each in candidates
        if each.finders or each.located.prior_status == "prior_confirmed_same_source"
        for cite in each.located.claim.causes
    ]
    for cause in history.causes:
        if isinstance(record := cause.record, Rejected) and cause.same_source:
            root = record.evidence[0]
            known.append(Pointer(cause.path(root.file), root.line, f"Disproved earlier: {record.title}"))
    return known


def to_revisit(recalled: Sequence[Recalled]) -> list[Pointer]:
    changed = (each.earlier for each in recalled if each.units and each.source != "same")
    return [
        Pointer(each.file, each.line, f"Found here earlier; the source may differ: {each.title}") for each in changed
    ]


def _cwe(cause: Cause) -> int:
    named = re.search(r"CWE-([1-9]\d{0,3})\b", f"{cause.record.title} {cause.record.description}")
    return cause.detail.cwe if cause.detail else int(named[1]) if named else UNKNOWN_CWE


def _reproduction(cause: Cause) -> tuple[tuple[str, str], ...]:
    """What an earlier verifier ran, so that today's need not write it again. It is replayed like any other."""
    if (made := cause.reproduction) is None:
        return ()
    summary = "\n".join(
        f"{name}: {getattr(made, name)!r}"
        for name in ("command", "benign_input", "hostile_input", "ran_text", "failure_text", "writable_copy")
    )
    return (("an earlier reproduction", summary), *((f"its file {file.path}", file.content) for file in made.files))
