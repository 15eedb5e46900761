"""How history shapes today's plan: what rests, what goes first, and which records are checked again."""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.method import ledger
from vulnhunt.method.assignments import Pointer
from vulnhunt.method.history import Cause, History
from vulnhunt.method.locating import locate
from vulnhunt.method.masking import Masker
from vulnhunt.method.planning import HISTORY, TIER, Planner, reranked
from vulnhunt.method.records import Confirmed, NeedsValidation, Rejected
from vulnhunt.method.state import BUILTIN, Candidate, Spec, Work
from vulnhunt.method.submissions import Cite, Claim
from vulnhunt.method.surfaces import Surface
from vulnhunt.method.survey import Range
from vulnhunt.method.weaknesses import UNKNOWN_CWE, class_of, family_of

UNCHANGED = "An earlier run covered it, and its source has not changed."
_CARRIED = "This unit exists to verify an earlier finding again; the source around it belongs to other units."


def with_history(works: Sequence[Work], history: History, spec: Spec) -> Iterator[Work]:
    seen = {each.coverage_id: each for each in history.units}
    for work in works:
        before = seen.get(work.unit.coverage_id)
        work = replace(work, unit=replace(work.unit, prior_status=before.status if before else history.unseen))
        if work.unit.status != "planned" or before is None:
            yield work
        elif before.status != "prior_covered_same_source":
            yield reranked(work, HISTORY, 0)
        elif before.settled == work.unit.starting_paths and spec.profile != "deep" and spec.model != BUILTIN:
            yield ledger.defer(work, "unchanged", UNCHANGED)
        else:
            yield reranked(work, TIER, 2)


def files_cited(history: History, planner: Planner) -> set[str]:
    cited = {cause.path(path) for cause in history.causes for path, _ in _places(cause)}
    return cited & planner.target.files.keys()


def carry(
    history: History, planner: Planner, text: Mapping[str, Sequence[str]], masker: Masker, planned: Sequence[Work]
) -> tuple[list[Work], list[Candidate], list[str]]:
    """The units, candidates and notices that earlier records call for. `text` holds `files_cited`."""
    works, candidates, notices = [], [], []
    in_plan = {work.unit.coverage_id for work in planned if work.unit.status == "planned"}
    for cause in history.causes:
        record = cause.record
        if isinstance(record, Rejected) or cause.gone or planner.spec.domain:
            continue
        claim = _claim(cause, text)
        units = tuple(each for each in cause.units if each in in_plan)
        if claim and _carried(cause, planner.spec):
            if any(planner.scope.has(cite.file, cite.line) for cite in claim.cites):
                located = locate(claim, text, planner.target, history, masker)
                located = replace(located, fingerprint=record.fingerprint, prior_status=cause.status)
                ranges = tuple(dict.fromkeys(Range(cite.file, cite.line, cite.line) for cite in claim.cites))
                work = ledger.defer(_own_unit(cause, ranges, planner), "carried", _CARRIED)
                works.append(work)
                units = (work.unit.coverage_id, *units)
                candidates.append(Candidate(located=located, units=units, artifacts=_reproduction(cause)))
        elif isinstance(record, Confirmed) and not units:
            if (path := cause.path(_places(cause)[0][0])) in text:
                works.append(_own_unit(cause, (planner.target.whole(path),), planner))
            else:
                notices.append(f"The earlier finding {record.fingerprint} was in {path}, which is no longer there.")
    return works, candidates, notices


def to_skip(history: History, candidates: Sequence[Candidate]) -> list[Pointer]:
    """Root causes that hunters need not report: today's, and claims that were rejected on this same source."""
    known = [
        Pointer(each.located.anchor.file, each.located.anchor.line, each.located.claim.title)
        for each in candidates
        if each.finders or each.located.prior_status == "prior_confirmed_same_source"
    ]
    rejected = [cause for cause in history.causes if isinstance(cause.record, Rejected) and cause.same_source]
    return known + [_pointer(cause, "Disproved earlier") for cause in rejected]


def to_revisit(history: History) -> list[Pointer]:
    """Earlier findings and leads whose source has changed, so that their lines may have moved."""
    changed = (cause for cause in history.causes if not (cause.same_source or cause.gone))
    return [
        _pointer(cause, "Found here before the source changed")
        for cause in changed
        if cause.record.verdict != "rejected"
    ]


def _pointer(cause: Cause, words: str) -> Pointer:
    path, line = _places(cause)[0]
    return Pointer(cause.path(path), line, f"{words}: {cause.record.title}")


def _carried(cause: Cause, spec: Spec) -> bool:
    if cause.detail is None:
        return True  # nothing says whether its source changed, so a verifier must look
    # The analyst finds its own leads again for free, and should drop those that its rules no longer raise.
    redone = isinstance(cause.record, NeedsValidation) and spec.model == BUILTIN and not cause.by_model
    return cause.same_source and not redone


def _places(cause: Cause) -> list[tuple[str, int]]:
    """The root cause, then the trace."""
    record = cause.record
    root = record.evidence[0] if cause.detail else record.trace[-1]
    return [(root.file, root.line), *((step.file, step.line) for step in record.trace)]


def _cwe(cause: Cause) -> int:
    named = re.search(r"CWE-([1-9]\d{0,3})\b", f"{cause.record.title} {cause.record.description}")
    return cause.detail.cwe if cause.detail else int(named[1]) if named else UNKNOWN_CWE


def _claim(cause: Cause, text: Mapping[str, Sequence[str]]) -> Claim | None:
    """The record as a claim on today's source, if its lines are all there."""
    record, detail = cause.record, cause.detail
    why = record.root_cause if isinstance(record, Confirmed) else record.claimed_root_cause
    cites = []
    for (old, line), description in zip(
        _places(cause), (why, *(step.description for step in record.trace)), strict=True
    ):
        lines = text.get(path := cause.path(old), ())
        if line > len(lines):
            return None
        cites.append(Cite(path, line, lines[line - 1].strip()[:200] or "(blank)", description[:2000]))
    trace = ledger.distinct(cites[1:])
    unknown = "Not stated by the earlier record."
    return Claim(
        title=record.title[:200],
        description=record.description[:8000],
        cwe=_cwe(cause),
        attacker=detail.attacker if detail else unknown,
        affected=detail.affected if detail else unknown,
        root_cause=cites[0],
        trace=trace if len(trace) <= 40 else (*trace[:39], trace[-1]),
    )


def _own_unit(cause: Cause, ranges: tuple[Range, ...], planner: Planner) -> Work:
    fingerprint = cause.record.fingerprint
    surface = Surface(
        ref=f"finding/{fingerprint}",
        label=f"earlier finding {fingerprint}",
        boundary="internal",
        ranges=ranges,
        classes=(class_of(family_of(_cwe(cause))),),
    )
    work = next(planner.units_for(surface, f"An earlier run found this here: {cause.record.title}"))
    return replace(reranked(work, HISTORY, 0), unit=replace(work.unit, prior_status=cause.status))


def _reproduction(cause: Cause) -> tuple[tuple[str, str], ...]:
    """What an earlier verifier ran, so that today's need not write it again. It is replayed like any other."""
    made = cause.detail.reproduction if cause.detail else None
    if made is None:
        return ()
    summary = "\n".join(
        f"{name}: {getattr(made, name)!r}"
        for name in ("command", "benign_input", "hostile_input", "ran_text", "failure_text", "writable_copy")
    )
    return (("an earlier reproduction", summary), *((f"its file {file.path}", file.content) for file in made.files))
