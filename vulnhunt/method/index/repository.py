"""One repository's part of the index, and how a run that has ended changes it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.records import Rejected
from vulnhunt.formats.run import Run, Triage
from vulnhunt.method.history import triage
from vulnhunt.method.history.moves import hashes_of
from vulnhunt.method.index import results
from vulnhunt.method.index.events import Event, of_findings
from vulnhunt.method.index.results import Tracked, Witness
from vulnhunt.method.index.rows import CLOSED, DISMISSED, Audited, Counts, Decided, Finding, Gap, Repo, finding_id

_GAPS_MAX = 5
_NAMED_MAX = 5
_USUAL_REF = re.compile(r"(refs/heads/|(refs/remotes/)?origin/)?(HEAD|main|master)")
_PULL_REQUEST_REF = re.compile(r"(refs/)?(remotes/)?(origin/)?(pull|pr|merge-requests|pull-requests|changes)/\d.*")


class Followed(Repo, frozen=True, kw_only=True):
    has_usual_ref: bool = False  # once it has, runs of other refs are of other branches


class Repository:
    """It starts as stored. `changed` and `moves` say what has to be stored again."""

    def __init__(self, followed: Followed, tracked: Iterable[Tracked]) -> None:
        self._followed = followed
        self._before = {each.finding.fingerprint: each for each in tracked}
        self.tracked = dict(self._before)
        self.moves = Counter[tuple[str, bool]]()  # of what is open, by day and by whether it is confirmed

    @property
    def followed(self) -> Followed:
        findings = [each.finding for each in self.tracked.values()]
        return replace(
            self._followed,
            open=Counts(**Counter[str](each.grade for each in findings if each.state == "open")),
            dismissed=sum(each.state in DISMISSED for each in findings),
            closed=sum(each.state in CLOSED for each in findings),
        )

    @property
    def changed(self) -> list[tuple[Finding | None, Tracked]]:
        """Each with what it was."""
        pairs = ((self._before.get(key), new) for key, new in self.tracked.items())
        return [(old.finding if old else None, new) for old, new in pairs if old != new]

    @property
    def expires(self) -> str | None:
        """The first day after which a decision no longer holds."""
        dismissed = (each.finding.triage for each in self.tracked.values() if each.finding.state in DISMISSED)
        return min((each.until for each in dismissed if each and each.until), default=None)

    def events(self, run_id: str | None, at: str) -> Iterable[Event]:
        return of_findings(((old, new.finding) for old, new in self.changed), run_id, at)

    def untracked(self, run: Run, decisions: Mapping[str, Triage]) -> list[Decided]:
        """The decisions about those of a run's results that the main branch does not have."""
        repo = self._followed
        return [
            Decided(
                id=finding_id(repo.repo_key, record.fingerprint),
                repo=repo.repo,
                repo_key=repo.repo_key,
                title=record.title,
                file=detail.anchor.file,
                line=detail.anchor.line,
                triage=decisions[record.fingerprint],
            )
            for record, detail in zip(run.findings, run.details, strict=True)
            if record.fingerprint in decisions and record.fingerprint not in self.tracked
        ]

    def count(self, *, more_runs: int, more_cost_usd: float, unreadable: int) -> None:
        runs, cost_usd = self._followed.runs + more_runs, round(self._followed.cost_usd + more_cost_usd, 6)
        self._update(runs=runs, cost_usd=cost_usd, runs_unreadable=unreadable)

    def add(self, run: Run, number: int, cost_usd: float, decisions: Mapping[str, Triage]) -> None:
        """`number` is that of its folder. The run of a pull request or of another branch changes no finding."""
        metadata, repo = run.metadata, self._followed
        self._update(unpriced=repo.unpriced or any(each.usage.unpriced for each in metadata.spending))
        is_usual = metadata.ref is None or bool(_USUAL_REF.fullmatch(metadata.ref))
        is_other = not is_usual and (self._followed.has_usual_ref or _PULL_REQUEST_REF.fullmatch(metadata.ref or ""))
        if metadata.diff or is_other:
            return
        audited = _audited(run, cost_usd)
        is_whole = metadata.run_status == "complete" and not metadata.narrowed
        self._update(has_usual_ref=self._followed.has_usual_ref or is_usual)
        if repo.last_run is None or repo.last_run.started_at <= audited.started_at:
            self._update(last_run=audited, target=metadata.target)
        if is_whole and (repo.last_whole is None or repo.last_whole.started_at <= audited.started_at):
            self._update(last_whole=audited)
        order = (metadata.started_at, number)
        witness = Witness(
            run_id=metadata.run_id, at=audited.ended_at, order=order, is_whole=is_whole, hashes=hashes_of(run.files)
        )
        self._follow(run, witness, decisions)

    def _follow(self, run: Run, witness: Witness, decisions: Mapping[str, Triage]) -> None:
        repo = self._followed
        pairs = zip(run.findings, run.details, strict=True)
        found = {pair[0].fingerprint: pair for pair in pairs if not isinstance(pair[0], Rejected)}
        earlier = {each.fingerprint: each for each in run.metadata.earlier}
        for key in {**self.tracked, **found}:
            if (old := self.tracked.get(key)) and old.order > witness.order:
                continue
            said = old.finding.triage if old else None
            if key in found:
                new, shown = results.reported(old, *found[key], witness, repo.repo, repo.repo_key), found[key][1].triage
            elif old:
                new = results.unreported(old, listed := earlier.get(key), witness)
                shown = listed.triage if listed and listed.in_scope and not listed.closed_in else said
            self._put(new, witness.at)
            if new.finding.state not in CLOSED:
                # A narrowed run that was given no project file does not show that the file's decisions are gone.
                keeps = said and said.source and not witness.is_whole and not run.metadata.project
                stored = decisions.get(key)
                if stored and stored.decided_at > witness.at and not (said and said.decided_at == stored.decided_at):
                    stored = None  # old runs are being read, and its time has not come
                self._put(results.triaged(new, said if keeps else shown, stored, witness.at), witness.at)

    def decide(self, decisions: Mapping[str, Triage], now: str) -> None:
        """Also ends those that have expired."""
        for key, old in list(self.tracked.items()):
            if key in decisions or old.finding.triage:
                self._put(results.triaged(old, old.finding.triage, decisions.get(key), now), now)

    def _put(self, new: Tracked, at: str) -> None:
        old = self.tracked.get(key := new.finding.fingerprint)
        day = (new.finding.changed_at if old and old.finding.state != new.finding.state else at)[:10]
        for each, sign in ((old, -1), (new, 1)):
            if each and each.finding.state == "open":
                self.moves[day, each.finding.severity is not None] += sign
        self.tracked[key] = new

    def _update(self, **fields: object) -> None:
        self._followed = replace(self._followed, **fields)


def _audited(run: Run, cost_usd: float) -> Audited:
    metadata = run.metadata
    units = [unit for unit in run.ledger if unit.status != "not_applicable"]
    gaps = sorted(metadata.unexamined, key=lambda each: -len(each.paths))[:_GAPS_MAX]
    return Audited(
        run_id=metadata.run_id,
        started_at=metadata.started_at,
        ended_at=metadata.ended_at or metadata.started_at,
        run_status=metadata.run_status,
        incomplete_reason=metadata.incomplete_reason,
        commit=metadata.source_ref.commit,
        model=metadata.model,
        cost_usd=cost_usd,
        units=len(units),
        units_not_examined=sum(unit.status not in ("covered", "candidate") for unit in units),
        # Format 1 did not say which files were application code.
        files_not_examined=len({path for each in metadata.unexamined for path in each.paths})
        if metadata.format_version > 1
        else None,
        files_excluded=sum(each.files for each in metadata.excluded),
        gaps=tuple(Gap(why=each.why[:500], files=len(each.paths), named=each.paths[:_NAMED_MAX]) for each in gaps),
        partial_reasons=metadata.partial_reasons,
    )


class Counted(Struct, frozen=True, array_like=True):
    """What a run's status needs of one of its results, to leave it out once it is dismissed."""

    fingerprint: str
    is_confirmed: bool
    code: str
    trace_code: str
    dismissed_by: str  # as the run ended: "project", "decision" or ""


def counted_in(run: Run) -> tuple[Counted, ...]:
    return tuple(
        Counted(
            record.fingerprint,
            record.level is not None,
            detail.anchor.code,
            detail.anchor.trace_code,
            "" if not detail.suppressed else "project" if detail.triage and detail.triage.source else "decision",
        )
        for record, detail in zip(run.findings, run.details, strict=True)
        if not isinstance(record, Rejected)
    )


def recount(counted: Iterable[Counted], decisions: Mapping[str, Triage], now: str) -> dict[str, int]:
    counts = Counter[bool | None]()
    for each in counted:
        if decision := decisions.get(each.fingerprint):
            decision = (
                triage.unless_expired(decision, now) if each.dismissed_by else triage.as_of(decision, each, None, now)
            )
        counts[None if each.dismissed_by == "project" or (decision and decision.suppresses) else each.is_confirmed] += 1
    return {"confirmed": counts[True], "leads": counts[False], "dismissed": counts[None]}
