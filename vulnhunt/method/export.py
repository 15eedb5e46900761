"""From an audit's state to the run that its folder holds."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.formats.run import Alert, FileCoverage, Hardening, Metadata, Run, Spending, Triage, Unvalidated, Usage
from vulnhunt.method import priority, requests
from vulnhunt.method.contract.trust import in_words
from vulnhunt.method.grouping import distinct
from vulnhunt.method.history import diffs, outcomes, reuse
from vulnhunt.method.history.known import Known
from vulnhunt.method.planning import alerts, reconnaissance
from vulnhunt.method.planning.scope import Wanted
from vulnhunt.method.state import endings
from vulnhunt.method.state.rows import ROLES, View, verdict_of
from vulnhunt.method.state.verdicts import finding_of
from vulnhunt.method.target.classes import ORDINARY
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Manifest
from vulnhunt.method.target.weaknesses import kind_of


def run_of(accepted: Metadata, view: View, manifest: Manifest, decisions: Mapping[str, Triage]) -> Run:
    """`accepted` is the metadata as it was written at acceptance."""
    metadata = metadata_of(accepted, view)
    final = [candidate for candidate in view.candidates if candidate.stage == "final"]
    findings = list(map(finding_of, final))
    known = Known(view.progress.recalled, decisions, manifest.diff, metadata)
    details = (known.detail(*finding, each.other_ways) for finding, each in zip(findings, final, strict=True))
    return Run(
        metadata=replace(
            metadata,
            partial_reasons=(*metadata.partial_reasons, *diffs.left_out(manifest, view.works)),
            alerts=tuple(_scoped(metadata.alerts, Wanted(view.spec), manifest)),
            earlier=tuple(map(known.earlier, metadata.earlier)),
        ),
        architecture=view.progress.architecture,
        ledger=tuple(sorted((work.unit for work in view.works), key=lambda unit: unit.coverage_id)),
        files=tuple(_files(view, manifest)),
        findings=tuple(record for record, _ in findings),
        details=tuple(details),
    )


def metadata_of(accepted: Metadata, view: View) -> Metadata:
    progress, ending = view.progress, view.progress.ending
    reasons = tuple(endings.partial_reasons(view.spec, progress, view.works))
    faults = [each.sandbox_fault for each in view.tickets if each.sandbox_fault and each.role != "hunter"]
    failed = (
        [f"The sandbox failed {len(faults)} verifiers, so some leads could not be tried: {faults[0]}"] if faults else []
    )
    class_files = (work.unit.canonical_refs.attack_class.partition("#")[0] for work in view.works)
    metadata = replace(
        accepted,
        agents_spent=len(view.tickets),
        agents_planned=progress.agents_planned,
        spending=tuple(_spending(view)),
        rules=progress.rules,
        toolchain=progress.toolchain,
        startups=tuple(replace(each, state="", routes=(), output="") for each in progress.startups),
        no_sandbox=progress.no_sandbox,
        selected_companion_files=tuple(sorted(set(class_files) - {ORDINARY})),
        ended_at=progress.ended_at,
        run_status="incomplete" if ending else "complete",
        incomplete_reason=ending.reason if ending else None,
        incomplete_detail=ending.detail if ending else "",
        partial=bool(reasons),
        partial_reasons=reasons,
        notices=(*accepted.notices, *progress.notices, *failed),
        sandbox_faults=len(faults),
        waves=progress.wave,
        coverage_clean=endings.coverage_clean(view.spec, progress, view.works),
        unexamined=endings.unexamined(view.spec, progress, view.works),
        critic_assessment=progress.critic_assessment,
        unvalidated=tuple(_unvalidated(view)),
        hardening=tuple(_notes(view)),
        unhunted=distinct(requests.unhunted(view)),
        trust=tuple(map(in_words, reconnaissance.trust(view.with_reused).values())),
        reconnaissance=tuple(reuse.to_keep(view)),
        alerts=tuple(alerts.conclude(view.spec.alerts, view.works, view.candidates)),
        artifacts=tuple(sorted(artifact for ticket in view.tickets for artifact in ticket.artifacts)),
    )
    earlier = (
        each if each.severity or each.urgency else replace(each, urgency=priority.UNKNOWN)
        for each in outcomes.conclude(view, metadata)
    )
    return replace(metadata, earlier=tuple(earlier))


def _scoped(placed: Sequence[Alert], wanted: Wanted, manifest: Manifest) -> Iterator[Alert]:
    """An alert on a test or a document has no unit to say whether the run answers for it.

    One on a file that the target lacks may be meant for any, so only an exclusion takes it out.
    """
    diff, paths = manifest.diff, {file.path for file in manifest.files}
    asked = {*(each.path for each in diff.changed), *diff.skipped} if diff else paths
    for alert in placed:
        outside = wanted.excludes(alert.file) or (
            alert.file in paths and not (alert.file in wanted and alert.file in asked)
        )
        is_open = not alert.fingerprint and alert.unit_status in (None, "not_applicable")
        yield replace(alert, unit_status="out_of_scope") if outside and is_open else alert


def _notes(view: View) -> Iterator[Hardening]:
    """Less those that have become a finding or a lead."""

    claims = (
        each.located.claim for each in view.candidates if each.stage == "final" and verdict_of(each) != "rejected"
    )
    reported = {(*cite.place, kind_of(claim.cwe)) for claim in claims for cite in claim.causes}
    return (each for each in requests.notes_of(view) if (each.file, each.line, kind_of(each.cwe)) not in reported)


def _unvalidated(view: View) -> Iterator[Unvalidated]:
    for candidate in view.candidates:
        if stop := candidate.abandoned:
            claim = candidate.located.claim
            for cite in claim.causes:
                yield Unvalidated(
                    fingerprint=candidate.fingerprint,
                    title=claim.title,
                    file=cite.file,
                    line=cite.line,
                    reason=stop.detail,
                )


def _spending(view: View) -> Iterator[Spending]:
    for role in ROLES:
        if tickets := [ticket for ticket in view.tickets if ticket.role == role]:
            yield Spending(
                role=role,
                model=view.spec.verifier_model if role in ("verifier", "reviewer") else view.spec.model,
                agents=len(tickets),
                failed=sum(ticket.state != "done" for ticket in tickets),
                usage=sum((ticket.usage for ticket in tickets), Usage()),
            )


def _files(view: View, manifest: Manifest) -> Iterator[FileCoverage]:
    # What an agent was shown counts only if it went on to give a result.
    served = Lines(lines for ticket in view.tickets if ticket.state == "done" for lines in ticket.served)
    in_part = {path for ticket in view.tickets if ticket.state == "done" for path in ticket.served_in_part}
    why_not: dict[str, str] = {}
    for work in sorted(view.works, key=endings.in_scope):
        if work.unit.unresolved:
            why_not |= dict.fromkeys(work.unit.starting_paths, work.unit.unresolved[0])
    for file in manifest.files:
        read = served.count(file.path)
        counted = FileCoverage(
            path=file.path, state="skipped", reason="", sha256=file.sha256, lines=file.lines, lines_read=read
        )
        if file.skipped or not file.lines:
            yield replace(counted, reason=file.skipped or "It is empty.")
        elif read and file.path in view.progress.failed:
            yield replace(counted, state="partly_read", reason="The built-in analyst failed on it.", lines_read=0)
        elif read:
            state = "read" if read >= file.lines else "partly_read"
            yield replace(counted, state=state, reason=f"{read} of {file.lines} lines were read.")
        elif file.path in in_part:
            yield replace(counted, state="partly_read", reason="Part of a long line was read.")
        else:
            fallback = "It is not source or configuration." if file.purpose == "other" else "No agent was given it."
            yield replace(counted, state="not_read", reason=why_not.get(file.path, fallback))
