"""From a claim and a verdict to a record, and when a replacement needs yet another pair of eyes."""

from msgspec.structs import replace

from vulnhunt.formats import records
from vulnhunt.formats.records import Record
from vulnhunt.formats.run import Detail
from vulnhunt.method.contract.submissions import Claim, Confirm, Reject, Suspect, Verdict
from vulnhunt.method.contract.trust import in_words, is_id
from vulnhunt.method.grouping import distinct
from vulnhunt.method.history.triage import whole_code
from vulnhunt.method.priority import urgency_of
from vulnhunt.method.state.rows import Candidate, Located

_STRENGTH = {Reject: 0, Suspect: 1, Confirm: 2}


def needs_another_check(old_claim: Claim, old: Verdict, new_claim: Claim, new: Verdict) -> bool:
    """Whether a reviewer's replacement says anything that no second agent has checked."""
    if isinstance(new, Reject):
        return False
    if _STRENGTH[type(new)] > _STRENGTH[type(old)] or _substance(old_claim) != _substance(new_claim):
        return True
    if isinstance(old, Confirm) and isinstance(new, Confirm):
        return any(
            getattr(old, name) != getattr(new, name)
            for name in ("reproduction", "observed_result", "severity", "conditions")
        )
    return False


def _substance(claim: Claim) -> object:
    places = tuple((cite.file, cite.line) for cite in claim.cites)
    return places, claim.root_cause.description, claim.cwe, claim.attacker, claim.affected


def record_of(located: Located, verdict: Verdict) -> Record:
    claim = located.claim
    cause = claim.root_cause
    last = len(claim.trace) - 1
    trace = tuple(
        records.Step(
            "sink" if index == last else "propagation" if index else "entrypoint",
            cite.file,
            cite.line,
            scope,
            cite.description,
        )
        for index, (cite, scope) in enumerate(zip(claim.trace, located.scopes, strict=True))
    )
    evidence = tuple(records.Evidence(each.file, each.line, each.description) for each in claim.causes)
    head = (located.fingerprint, claim.title, claim.description, distinct(trace), evidence)
    match verdict:
        case Reject():
            return records.Rejected(*head, cause.description, verdict.reason)
        case Suspect():
            return records.NeedsValidation(
                *head, cause.description, distinct(verdict.blockers), verdict.validation_plan
            )
        case Confirm():
            return records.Confirmed(
                *head,
                root_cause=cause.description,
                intended_behavior=verdict.intended_behavior,
                conditions=distinct(verdict.conditions),
                execution=_execution(claim, verdict),
                remediation=records.Remediation(verdict.fix, verdict.code_changes),
                severity=verdict.severity,
                confidence=verdict.confidence,
            )


def _execution(claim: Claim, verdict: Confirm) -> records.Execution:
    reproduction = verdict.reproduction
    names = ", ".join(file.path for file in reproduction.files)
    return records.Execution(
        attacker_perspective=claim.attacker,
        payloads=(reproduction.hostile_input,),
        instructions=(
            *([f"In the sandbox, write these files of finding-details.json to /scratch: {names}"] if names else []),
            f"With the payload as its input, run: {reproduction.command}",
        ),
        observed_result=verdict.observed_result,
    )


def finding_of(candidate: Candidate) -> tuple[Record, Detail]:
    """What a final candidate puts into findings.json and finding-details.json."""
    located, verdict = candidate.located, candidate.verdict
    if verdict is None:
        assert located.disproved is not None, "a final candidate has a verdict, today's or an earlier run's"
        return located.disproved
    record, urgency = record_of(located, verdict), None
    if isinstance(record, records.NeedsValidation) and isinstance(verdict, Suspect):
        urgency = urgency_of(record, located.claim.cwe, located.reach, candidate.derived, verdict.fix)
    stated = [each for each in verdict.rests_on if not is_id(each)] if isinstance(verdict, Reject) else []
    # A later run judges it again once a document that it rests on has changed.
    documents = (cite.file for each in candidate.trust for cite in each.cites)
    return record, Detail(
        fingerprint=located.fingerprint,
        cwe=located.claim.cwe,
        anchor=replace(located.anchor, trace_code=whole_code(located)),
        attacker=located.claim.attacker,
        affected=located.claim.affected,
        excerpts=located.excerpts,
        finders=candidate.finders,
        verifiers=candidate.verifiers,
        facts=distinct((*located.claim.facts, *stated)),
        trust=tuple(map(in_words, candidate.trust)),
        reproduction=verdict.reproduction if isinstance(verdict, Confirm) else None,
        receipts=candidate.receipts,
        receipt_paths=candidate.receipt_paths,
        regression_case=verdict.regression_case if isinstance(verdict, Confirm) else "",
        reviewed=distinct((*(path for check in verdict.checks for path in check.paths), *documents)),
        prior_status=located.prior_status,
        urgency=urgency,
    )
