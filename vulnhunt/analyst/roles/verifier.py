"""The analyst as a verifier and a reviewer.

It stands behind a claim only if its own rules find the same defect in the source. Rules miss things, and a
reproduction can fail for many reasons, so it never rejects one.
"""

from msgspec.structs import replace

from vulnhunt.agents.interface import ToolError, Tools
from vulnhunt.analyst.interface import Lead
from vulnhunt.analyst.proof.prover import Blocked, is_own, prove
from vulnhunt.analyst.proof.wording import cut
from vulnhunt.analyst.roles.leads import Leads, claim_of
from vulnhunt.formats.records import ValidationPlan
from vulnhunt.method.contract.assignments import ReviewRecord, Validate
from vulnhunt.method.contract.proof import shortfalls
from vulnhunt.method.contract.submissions import Checked, Claim, Confirm, Review, Suspect, Uphold, Validation
from vulnhunt.method.state.events import ValidationByRules
from vulnhunt.method.state.rows import Derivation
from vulnhunt.method.target.survey import Range
from vulnhunt.method.target.weaknesses import OTHER, family_of

NO_RULE = "The built-in analyst has no rule that derives this claim from the source, so it cannot judge it."
_FOREIGN_REPRODUCTION = "The built-in analyst cannot judge a reproduction that it did not write."
_ASK_A_MODEL = ValidationPlan(local="Audit again with a model as the verifier (--verifier-model).")
_INVARIANT = "The built-in rules find the same defect at the same place."


async def validate(assignment: Validate, tools: Tools, leads: Leads) -> None:
    lead, check = await _derive(assignment.claim, tools, leads)
    if lead is None:
        await tools.submit(Validation(Suspect(checks=(check,), blockers=(NO_RULE,), validation_plan=_ASK_A_MODEL)))
        return
    # Only what the rules derived may be confirmed, so another finder's account gives way to theirs.
    own = replace(await claim_of(lead, tools), root_cause=assignment.claim.root_cause)
    # Not compared whole: the claim comes back with its secrets masked.
    is_same = (_lines(own), own.title, own.cwe) == (
        _lines(assignment.claim),
        assignment.claim.title,
        assignment.claim.cwe,
    )
    outcome = await prove(lead, tools, check)
    if isinstance(outcome, Confirm):
        try:
            await tools.submit(Validation(replace(outcome, claim=None if is_same else own)))
            return
        except ToolError as error:
            reason = str(error).strip().partition("\n")[0]
            outcome = Blocked(f"The reproduction worked once, but was not accepted. {reason}")
    plan = ValidationPlan(local=cut(f"{outcome.remedy} {lead.regression}"))
    suspect = Suspect(checks=(check,), blockers=(cut(outcome.reason),), validation_plan=plan, fix=cut(lead.fix))
    # Another finder may have traced what a check only matches, or another way in than the one that was tried.
    traced = lead.input is not None
    held = outcome.held and is_same and not (lead.also_from or lead.places)
    derived = Derivation(traced=traced, held=held, unsure=lead.unsure and is_same)
    await tools.submit(ValidationByRules(suspect, derived=derived if traced or is_same else None))


async def review(assignment: ReviewRecord, tools: Tools, leads: Leads) -> Review:
    lead, check = await _derive(assignment.claim, tools, leads)
    verdict = assignment.verdict
    blocker = None
    if lead is None:
        blocker = NO_RULE
    elif isinstance(verdict, Confirm):
        if failed := shortfalls(assignment.receipts):
            blocker = cut(f"The receipts do not prove it: {'; '.join(failed)}.")
        elif not is_own(verdict.reproduction, lead):
            blocker = _FOREIGN_REPRODUCTION
    if blocker is None or (isinstance(verdict, Suspect) and blocker in verdict.blockers):
        return Review(Uphold(checks=(check,)))
    return Review(Suspect(checks=(check,), blockers=(blocker,), validation_plan=_ASK_A_MODEL))


async def _derive(claim: Claim, tools: Tools, leads: Leads) -> tuple[Lead | None, Checked]:
    """Read what the claim cites, and find the lead that is the same defect."""
    cited = _lines(claim)
    for lines in sorted(set(cited)):
        await tools.read(lines)
    same = [lead for lead in leads.through(cited) if _is_like(lead.cwe, claim.cwe) and _is_at(lead, claim)]
    cause = (claim.root_cause.file, claim.root_cause.line)
    lead = min(
        same,
        key=lambda each: ((each.root_cause.file, each.root_cause.line) != cause, each.title != claim.title),
        default=None,
    )
    result = (
        f"The rule {lead.rule} matches at {lead.root_cause.file}:{lead.root_cause.line}."
        if lead
        else "No rule matches there, which does not disprove the claim."
    )
    paths = tuple(dict.fromkeys(each.path for each in cited))
    return lead, Checked(paths=paths, invariant=_INVARIANT, result=cut(result))


def _is_like(one: int, other: int) -> bool:
    return one == other or family_of(one) == family_of(other) != OTHER


def _is_at(lead: Lead, claim: Claim) -> bool:
    """The same root cause; or the same sink, with the claim's root cause on the way to it."""
    cause, end = claim.root_cause, claim.trace[-1]
    if any(cause.place == (each.file, each.line) for each in (lead.root_cause, *lead.places)):
        return True
    if lead.sink is None:
        return False
    sink = Range(lead.sink.file, lead.sink.line, lead.sink.last_line)
    on_the_way = any((cause.file, cause.line) == (place.file, place.line) for place in lead.trace)
    return sink.holds(cause.file, cause.line) or (on_the_way and sink.holds(end.file, end.line))


def _lines(claim: Claim) -> list[Range]:
    return [Range(cite.file, cite.line, cite.line) for cite in claim.cites]
