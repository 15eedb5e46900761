"""How one result's entry in the index follows runs and decisions.

Whether something is fixed is for `history.outcomes` to say, within a run. The index only chooses which runs to believe.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.records import NeedsValidation, Record
from vulnhunt.formats.run import Detail, Earlier, Triage
from vulnhunt.method.history import triage
from vulnhunt.method.history.moves import cited_files
from vulnhunt.method.index.rows import CLOSED, DISMISSED, Finding, Happening, State, finding_id
from vulnhunt.method.priority import urgency_of
from vulnhunt.method.target.fingerprints import digest

HISTORY_MAX = 200
_AWAITED = "Run {} found it {}, but only a complete audit of the whole repository closes it."
_UNCHANGED = "Run {} calls it fixed, but its source is as it was."
_UNSETTLED = "The latest run did not report it, which is no proof of a fix. {}"
_UNMENTIONED = "Run {} neither reported it nor showed that it is fixed."


class Witness(Struct, frozen=True, kw_only=True):
    """A run of the main branch."""

    run_id: str
    at: str
    order: tuple[str, int]  # of its snapshot among the repository's, since runs can end in another order
    is_whole: bool
    hashes: Mapping[str, str]

    def digest_of(self, paths: Iterable[str]) -> str:
        return digest(*(self.hashes.get(path, "") for path in paths))


class Tracked(Struct, frozen=True, kw_only=True):
    """A finding, with what it takes to follow it."""

    finding: Finding
    history: tuple[Happening, ...] = ()
    order: tuple[str, int] = ("", 0)  # of the latest run that spoke of it
    code: str = ""
    trace_code: str = ""
    places: tuple[str, ...] = ()  # the files of its root causes
    rests_on: tuple[str, ...] = ()  # the files behind its last record
    source: str = ""  # their digest then
    closing: Earlier | None = None  # the word of a narrowed or incomplete run


def _after(old: Tracked, event: Happening, state: State) -> Tracked:
    finding = old.finding if state == old.finding.state else replace(old.finding, state=state, changed_at=event.at)
    history = (*old.history, event)
    return replace(old, finding=finding, history=(history[0], *history[1:][1 - HISTORY_MAX :]))


def reported(old: Tracked | None, record: Record, detail: Detail, run: Witness, repo: str, repo_key: str) -> Tracked:
    """Any run of the main branch can open a finding. A confirmation stands until the finding is closed."""
    was = old.finding if old else None
    severity = record.level or (was.severity if was and was.state not in CLOSED else None)
    is_lead = isinstance(record, NeedsValidation)
    urgency = (detail.urgency or urgency_of(record, detail.cwe)) if isinstance(record, NeedsValidation) else None
    finding = Finding(
        id=was.id if was else finding_id(repo_key, record.fingerprint),
        repo=repo,
        repo_key=repo_key,
        fingerprint=record.fingerprint,
        state=was.state if was else "open",
        severity=severity,
        priority=urgency.priority if urgency and not severity else None,
        cwe=detail.cwe,
        title=record.title,
        file=detail.anchor.file,
        line=detail.anchor.line,
        first_seen=was.first_seen if was else run.at,
        last_seen=run.at,
        changed_at=was.changed_at if was else run.at,
        run_id=run.run_id,
        note="The latest run could not confirm it again." if severity and is_lead else "",
        triage=was.triage if was else None,
    )
    rests_on = tuple(sorted({*cited_files(record), *detail.reviewed}))
    new = Tracked(
        finding=finding,
        history=old.history if old else (),
        order=run.order,
        code=detail.anchor.code,
        trace_code=detail.anchor.trace_code,
        places=tuple(sorted({each.file for each in record.evidence})),
        rests_on=rests_on,
        source=run.digest_of(rests_on),
    )
    if was is None:
        return _after(new, Happening(at=run.at, kind="first_seen", run_id=run.run_id), "open")
    if was.state in CLOSED:
        return _after(new, Happening(at=run.at, kind="reopened", text="It was found again.", run_id=run.run_id), "open")
    if severity and not was.severity:
        return _after(new, Happening(at=run.at, kind="confirmed", text=severity, run_id=run.run_id), was.state)
    return new


def unreported(old: Tracked, said: Earlier | None, run: Witness) -> Tracked:
    """`said` is what the run says became of it. Only a whole run closes it, and only on a run's evidence."""
    if old.finding.state in CLOSED:
        return replace(old, order=run.order) if run.is_whole else old
    # A run lists what was closed only for so long, and all runs in that time may have been incomplete.
    if (said := said or (old.closing if run.is_whole else None)) is None:
        return _noting(old, _UNMENTIONED.format(run.run_id)) if run.is_whole else old
    if not said.closed_in:
        if not run.is_whole and not said.in_scope:
            return old
        moved = replace(old.finding, file=said.file, line=said.line, note=_UNSETTLED.format(said.reason))
        places = tuple(sorted({said.file, *(each.file for each in said.places)}))
        return replace(old, finding=moved, code=said.code, trace_code=said.trace_code, places=places, order=run.order)
    if said.fate == "fixed" and run.digest_of(old.rests_on) == old.source:
        return _noting(old, _UNCHANGED.format(said.closed_in))
    if not run.is_whole:
        return _noting(replace(old, closing=said), _AWAITED.format(said.closed_in, said.fate))
    event = Happening(
        at=run.at, kind="fixed" if said.fate == "fixed" else "disproved", text=said.reason, run_id=run.run_id
    )
    closed = _noting(replace(old, order=run.order, closing=None), said.reason)
    return _after(closed, event, "fixed" if said.fate == "fixed" else "disproved")


def _noting(old: Tracked, note: str) -> Tracked:
    return replace(old, finding=replace(old.finding, note=note))


def triaged(old: Tracked, said: Triage | None, stored: Triage | None, at: str) -> Tracked:
    """`said` is the decision as a run showed it, and `stored` is the latest that anyone made."""
    was, decision = old.finding, said and triage.unless_expired(said, at)
    by_project = bool(decision and decision.source and decision.suppresses)
    if stored and not by_project and not (said and _is_same(said, stored)):
        own = triage.as_of(stored, old, None, at)
        decision = decision if decision and decision.source and own.state == "open" else own
    if decision and was.triage and decision.source and _is_same(decision, was.triage):
        decision = replace(decision, decided_at=was.triage.decided_at)  # each run dates the project file's anew
    new = replace(old, finding=replace(was, triage=decision))
    state: State = was.state if was.state in CLOSED else decision.state if decision and decision.suppresses else "open"
    if decision and not (was.triage and _is_same(decision, was.triage)):
        when = max(decision.decided_at, was.changed_at)
        new = _after(new, Happening(at=when, kind="triaged", text=decision.reason, triage=decision), state)
    elif state != was.state and was.state in DISMISSED:
        why = decision.reopened if decision else "The project file's decision no longer applies."
        new = _after(new, Happening(at=at, kind="reopened", text=why), state)
    elif state != was.state:
        new = _after(new, Happening(at=at, kind="triaged", text="The decision holds again.", triage=decision), state)
    return new


def _is_same(one: Triage, other: Triage) -> bool:
    """A run may fill in the `trace_code` of a decision that had none."""

    def terms(each: Triage) -> Triage:
        dated = replace(each, decided_at="", code="") if each.source else each
        return replace(dated, reopened="", trace_code="")

    codes = {one.trace_code, other.trace_code} - {""}
    return terms(one) == terms(other) and (len(codes) < 2 or bool(one.source))
