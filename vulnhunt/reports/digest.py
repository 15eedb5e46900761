"""Everything that is said about a run, decided once. Markdown, HTML and the terminal only lay it out."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from vulnhunt.formats.layout import FINDINGS, LEDGER
from vulnhunt.formats.records import rank_of
from vulnhunt.formats.run import BUILTIN, Alert, Earlier, Metadata, Run, Spending, Usage
from vulnhunt.formats.terms import some
from vulnhunt.method import gate
from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.method.priority import lead_rank
from vulnhunt.reports import wording
from vulnhunt.reports.coverage import Coverage
from vulnhunt.reports.entries import Entry, entries_of
from vulnhunt.reports.wording import PHASES, count, level_of, plain, sentence

_NO_MODEL = "No model took part."
# Reasons for a partial pass that have a statement of their own.
_SAID_ALREADY = (
    _NO_MODEL,
    "The run ended before its work was done.",
    "Some application code was not examined.",
    "The operator excluded some files.",
)
_CLOSED: dict[Literal["fixed", "disproved"], str] = {
    "fixed": "Fixed since an earlier run.",
    "disproved": "Found earlier, and now disproved.",
}


class Statement(Struct, frozen=True):
    """Something that a reader must know before the results."""

    kind: Literal[
        "status",
        "unexamined",
        "no_model",
        "partial",
        "waived",
        "no_sandbox",
        "unsettled",
        "fixed",
        "disproved",
        "notices",
    ]
    head: str
    text: str = ""
    points: tuple[str, ...] = ()
    advice: str = ""
    tone: Literal["stop", "limit", "plain"] = "limit"


class Phase:
    def __init__(self, name: str, model: str, spending: Sequence[Spending]) -> None:
        self.name = name
        self.model = model
        self.agents = sum(each.agents for each in spending)
        self.failed = sum(each.failed for each in spending)
        self.usage = sum((each.usage for each in spending), Usage())


class Imported:
    def __init__(self, alert: Alert, entry: Entry | None) -> None:
        self.alert = alert
        self.entry = entry
        outcome = alert.outcome or (entry.record.verdict if entry else "No verdict, and no reason was recorded.")
        self.outcome = wording.OUTCOMES.get(outcome) or plain(outcome)


class Digest:
    def __init__(self, run: Run) -> None:
        self.metadata = metadata = run.metadata
        self.ran = metadata.agents_spent > 0  # False: there is no result of any kind to show
        self.statements = tuple(_statements(run))
        self.coverage = Coverage(run)
        self.critic = _critic(metadata)

        self.findings = entries_of(run, "confirmed")
        self.leads = entries_of(run, "needs_validation")
        self.rejected = entries_of(run, "rejected")
        self.entries = {entry.record.fingerprint: entry for entry in (*self.findings, *self.leads, *self.rejected)}
        self.posture = _posture(metadata, self.findings, self.leads, self.coverage)
        # What stands in place of an empty list.
        none = "None in what was examined." if self.coverage.units.examined else "None, because nothing was examined."
        self.no_findings = "None could be confirmed, because this run had no sandbox." if metadata.no_sandbox else none
        self.no_leads = none

        self.alerts = [Imported(alert, self.entries.get(alert.fingerprint or "")) for alert in metadata.alerts]
        self.hardening = list(grouped((each.note, each.where) for each in distinct(metadata.hardening)).items())
        known = (unit.prior_status for unit in run.ledger if unit.prior_status != "none")
        self.earlier = Counter(wording.EARLIER[status] for status in known).most_common()

        spent = grouped((each.role, each) for each in metadata.spending)
        self.phases = tuple(Phase(name, each.model, [each]) for role, name in PHASES.items() for each in spent[role])
        self.total = Phase("Total", "", metadata.spending)
        self.metered = self.total.usage != Usage()  # False: no model was called, so there are no tokens or cost to show
        self.spent = _spent(metadata, self.total.usage)
        self.facts = [(label, value) for label, value in _facts(run, self.spent) if value]


def _statements(run: Run) -> Iterator[Statement]:
    metadata = run.metadata
    ran = metadata.agents_spent > 0
    unexamined = Statement(
        "unexamined",
        "Application code was not examined.",
        points=tuple(f"{some(each.paths, 10)}: {each.why}" for each in metadata.unexamined),
    )
    is_complete = metadata.run_status == "complete"
    if unexamined.points and is_complete:
        yield unexamined
    if ran and metadata.model_free:
        yield Statement(
            "no_model",
            _NO_MODEL,
            "The built-in analyst applied fixed rules, which cannot judge what the code is meant to do. "
            "For a fuller audit, name a --model.",
        )
    partial = tuple(each for each in map(plain, metadata.partial_reasons) if each not in _SAID_ALREADY)
    yield _status(metadata, partial)
    if ran and metadata.partial and metadata.run_status != "complete":
        yield Statement("partial", "A partial pass.", points=partial)
    if unexamined.points and not is_complete:
        yield unexamined
    if waived := tuple(_waived(run)):
        yield Statement("waived", "Waived by the operator.", points=waived)
    if ran and metadata.no_sandbox:
        why = f"No code was run, so no lead could be confirmed. {plain(metadata.no_sandbox)}"
        yield Statement("no_sandbox", "Source only.", why)
    yield from _of_earlier_runs(metadata)
    if metadata.notices:
        yield Statement("notices", "Noted during the run.", points=tuple(map(sentence, metadata.notices)), tone="plain")


def _waived(run: Run) -> Iterator[str]:
    for each in run.metadata.excluded:
        more = f" and {each.files - len(each.named):,} more" if each.files > len(each.named) else ""
        files = f"excludes {', '.join(each.named)}{more}" if each.files else "matches no file"
        yield f"{each.pattern} ({each.reason or '--exclude'}) {files}."
    for lead in gate.results(run) if run.metadata.confirmed_only else ():
        if gate.might_reach(lead, "informational"):
            yield f"--confirmed-only lets a lead pass: {lead.title} ({lead.file}:{lead.line})."


def _of_earlier_runs(metadata: Metadata) -> Iterator[Statement]:
    def point(each: Earlier) -> str:
        level = "suppressed" if each.triage and each.triage.suppresses else level_of(each.severity, each.urgency)
        where = ", ".join((f"{each.file}:{each.line}", *(f"{place.file}:{place.line}" for place in each.places)))
        return f"{each.title} ({level}, {where}, {each.fingerprint}). {sentence(each.reason)}"

    in_order = sorted(
        metadata.earlier, key=lambda each: (not each.in_scope, rank_of(each.severity), lead_rank(each.urgency))
    )
    if unsettled := tuple(point(each) for each in in_order if not each.closed_in):
        yield Statement("unsettled", "Found earlier, and not shown to be fixed.", points=unsettled)
    for fate, head in _CLOSED.items():
        if closed := tuple(point(each) for each in in_order if (each.fate, each.closed_in) == (fate, metadata.run_id)):
            yield Statement(fate, head, points=closed, tone="plain")


def _status(metadata: Metadata, partial: tuple[str, ...]) -> Statement:
    cause, advice = wording.ENDINGS[metadata.incomplete_reason] if metadata.incomplete_reason else ("", "")
    why = f"{cause} {plain(metadata.incomplete_detail).removeprefix(cause).strip()}".strip()
    status = functools.partial(Statement, "status")
    if metadata.agents_spent == 0:
        return status("No audit pass ran.", why or "No agent was started.", advice=advice, tone="stop")
    if metadata.run_status == "in_progress":
        return status("Still in progress.", "Whatever is shown here may change.", tone="stop")
    if metadata.run_status == "incomplete":
        return status("This audit is incomplete.", why, advice=advice, tone="stop")
    if metadata.partial:
        return status("Complete, as a partial pass.", "The run reached its end, but is not a full audit.", partial)
    return status("Complete.", "The run reached its end, and every candidate was checked independently.", tone="plain")


def _posture(metadata: Metadata, findings: Sequence[Entry], leads: Sequence[Entry], coverage: Coverage) -> str:
    units = coverage.units
    if metadata.agents_spent == 0 or not (units.examined or findings or leads or metadata.unvalidated):
        return "Nothing was examined to a conclusion, so this run says nothing about the security of the target."
    results = []
    for noun, entries in (("confirmed finding", findings), ("lead", leads)):
        if levels := Counter(entry.level for entry in entries if not entry.suppressed):
            kinds = ", ".join(f"{number:,} {level}" for level, number in levels.items())
            results.append(f"{count(levels.total(), noun)} ({kinds})")
    standing = (each for each in metadata.earlier if not (each.triage and each.triage.suppresses))
    if unsettled := sum(each.fate == "not_looked_at_again" for each in standing):
        results.append(f"{count(unsettled, 'earlier result')} not looked at again")
    if metadata.unvalidated:
        results.append(count(len(metadata.unvalidated), "unchecked candidate"))
    examined = f"{units.examined:,} of {count(units.total, 'unit')}"
    dismissed = sum(entry.suppressed for entry in (*findings, *leads))
    apart = f" That leaves out {count(dismissed, 'dismissed result')}." * bool(dismissed)
    if not results:
        rest = " That says nothing about the rest." if units.examined < units.total else ""
        return f"No finding or lead in the {examined} examined.{apart}{rest}"
    if all(entry.suppressed for entry in findings):
        results.append("no confirmed finding")
    listed = f"{', '.join(results[:-1])} and {results[-1]}" if len(results) > 1 else results[0]
    return f"{listed}, from {examined} examined.{apart}"


def _spent(metadata: Metadata, usage: Usage) -> str:
    text = count(metadata.agents_spent, "agent")
    if metadata.budget is not None:
        text += f" of a budget of {metadata.budget:,}"
    if metadata.agents_planned:
        text += f" ({metadata.agents_planned:,} planned, not counting verifiers)"
    if tokens := usage.input_tokens + usage.output_tokens:
        text += f"; {count(tokens, 'token')}; cost {wording.cost(usage)}"
    if metadata.max_cost_usd is not None:
        text += f"; ceiling ${metadata.max_cost_usd:,.2f}"
    return text


def _facts(run: Run, spent: str) -> Iterator[tuple[str, str]]:
    metadata, source = run.metadata, run.metadata.source_ref
    yield "Target", metadata.target
    revision = f"commit {source.commit[:12]}" if source.commit else "no commit"
    changes = ", with uncommitted changes" * source.dirty
    yield "Source", f"{revision}{changes}; snapshot {source.snapshot[:12] or 'none'}"
    yield "Profile", metadata.profile
    scope = [
        some(metadata.scope_paths, 20),
        metadata.domain and f"the domain {metadata.domain}",
        metadata.diff and f"the diff {metadata.diff}",
    ]
    yield "Scope", "; ".join(filter(None, scope)) or "the whole target"
    finder, checker = (
        "the built-in analyst" if model == BUILTIN else model for model in (metadata.model, metadata.verifier_model)
    )
    yield "Models", finder if finder == checker else f"{finder} to search, {checker} to verify"
    yield "Spent", spent
    if toolchain := metadata.toolchain:
        lacking = f"; left out: {some(toolchain.left_out, 10)}" if toolchain.left_out else ""
        yield "Sandbox", f"the {toolchain.name} toolchain under {toolchain.engine}, with no network{lacking}"
    else:
        yield "Sandbox", "none; no code was run"
    yield "Project file", metadata.project or ""
    yield "Earlier runs", some(metadata.prior_run_paths, 5) or "none used"
    yield "Added domains", ", ".join(metadata.selected_companion_files)
    yield "Operator's classes", ", ".join(metadata.operator_class_files)
    for kind, items in ((FINDINGS, run.findings), (LEDGER, run.ledger)):
        if (parts := len(kind.parts(items))) > 1:
            rest = kind.name(2) if parts == 2 else f"{kind.name(2)} to {kind.name(parts)}"
            yield "Split file", f"{kind.name()} goes on in {rest}: read all {parts:,} parts"
    yield "Started", metadata.started_at
    yield "Ended", metadata.ended_at or ""
    yield "Run", f"{metadata.run_id}, by vulnhunt {metadata.vulnhunt_version}"


def _critic(metadata: Metadata) -> str:
    waves = count(metadata.waves, "wave")
    if metadata.coverage_clean:
        return f"After {waves} of hunting, the final critic asked for no more work in scope."
    return (
        f"After {waves} of hunting, coverage is not called clean: "
        "that takes the final critic's agreement, and no unit in scope left open."
    )
