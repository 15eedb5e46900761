"""The Evidence rules: a submission is held to what the tools recorded, and discarded whole if it says more."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from msgspec import Struct

from vulnhunt.formats.records import LEVELS
from vulnhunt.formats.terms import is_path, is_prose
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.contract import trust
from vulnhunt.method.contract.assignments import Assignment, Criticise, HuntUnits, Reconnoitre, ReviewRecord, Validate
from vulnhunt.method.target.lines import Lines, Pieces, Texts, paths_of
from vulnhunt.method.target.masking import MASK, Masker
from vulnhunt.method.target.survey import TargetFile
from vulnhunt.method.target.weaknesses import SECRET, family_of

_QUOTE_CHARS_MIN = 4
_NEAR_LINES = 500  # how far from a misquoted line the quote is looked for
_BEFORE_QUOTE_CHARS = 200
_REPRODUCTION_CHARS_MAX = 200_000
_MAY_BE_BLANK = frozenset({"symbol", "reproduction", "fixed_code", "ground"})


@dataclass(frozen=True, kw_only=True)
class Witness:
    """What the tools recorded of one agent."""

    files: Mapping[str, TargetFile]
    served: Lines
    pieces: Pieces
    text: Texts  # of each file that the submission cites, or of which a piece was shown
    runs: int
    facts: Collection[str]
    masker: Masker
    no_sandbox: str
    trust: Mapping[str, said.Trust] = field(default_factory=dict)
    changed: Lines = field(default_factory=Lines)  # by the diff under review
    shipped: Collection[str] = ()  # the texts of our own harness, whose words are no secret of the target's


def claims_in(submission: said.Submission) -> list[said.Claim]:
    """Those that the agent wrote itself."""
    match submission:
        case said.Hunt():
            return [found.claim for found in submission.candidates]
        case said.Validation() | said.Review():
            corrected = getattr(submission.result, "claim", None)
            return [*([corrected] if corrected else []), *submission.other_defects]
    return []


def cites_in(submission: said.Submission) -> list[said.Cite]:
    match submission:
        case said.Recon():
            own = [cite for each in submission.trust for cite in each.cites]
        case said.Hunt():
            own = [each.cite for each in submission.hardening]
        case _:
            own = []
    return [*own, *(cite for claim in claims_in(submission) for cite in claim.cites)]


def problems(assignment: Assignment, submission: said.Submission, witness: Witness) -> Iterator[str]:
    yield from _blanks(submission, "result")
    for cite in cites_in(submission):
        if problem := _unseen(cite, witness) or _misquoted(cite, witness):
            yield problem
    for claim in claims_in(submission):
        yield from _claim(claim, witness)
    match assignment, submission:
        case Reconnoitre(), said.Recon():
            yield from _trust(assignment, submission, witness)
        case HuntUnits(), said.Hunt():
            yield from _hunt(assignment, submission, witness)
        case Criticise(), said.Critique():
            known = {unit.handle for unit in assignment.units}
            yield from (f"There is no unit {each.unit!r}." for each in submission.reopen if each.unit not in known)
            numbers = (each.number for each in submission.hunt_notes)
            yield from (f"There is no note {each}." for each in numbers if not 1 <= each <= len(assignment.notes))
            yield from _merges(dict(assignment.mergeable), submission.merge)
        case Validate(claim=claim), said.Validation():
            yield from _judgement(claim, submission, witness, replayed=False)
        case ReviewRecord(claim=claim), said.Review():
            yield from _judgement(claim, submission, witness, replayed=isinstance(assignment.verdict, said.Confirm))
        case _:
            yield "That is not the kind of result that this assignment takes."


def _blanks(value: object, name: str) -> Iterator[str]:
    if isinstance(value, str) and not is_prose(value):
        yield f"{name} is blank."
    elif isinstance(value, tuple):
        for each in value:
            yield from _blanks(each, name)
    elif isinstance(value, Struct):
        for key in value.__struct_fields__:
            if key not in _MAY_BE_BLANK:
                yield from _blanks(getattr(value, key), key)


def _unstated(facts: Iterable[str], witness: Witness) -> Iterator[str]:
    return (f"The operator stated no fact {fact!r}." for fact in facts if fact not in witness.facts)


def _trust(assignment: Reconnoitre, recon: said.Recon, witness: Witness) -> Iterator[str]:
    if recon.trust and assignment.topic != "principals":
        yield "Leave `trust` out. The agent on principals settles it."
    for each in recon.trust:
        yield from _unstated(each.facts, witness)
        if not (each.facts or each.cites):
            yield f"Nothing says whether {each.actor!r} is trusted. Give `facts` or `cites`, or leave it out."
        for cite in each.cites:
            if not trust.is_document(cite.file):
                yield f"{cite.file} is no document for people, so it cannot say who is trusted."
            elif each.trusted and witness.changed.has(cite.file, cite.line):
                yield f"{cite.file}:{cite.line} is part of the change under review, which cannot grant trust."


def _claim(claim: said.Claim, witness: Witness) -> Iterator[str]:
    yield from _unstated(claim.facts, witness)
    if claim.places and family_of(claim.cwe) == SECRET:
        yield f"{claim.title!r} is about a secret. Each secret is a claim of its own, with no other `places`."
    places = [(cite.file, cite.line, cite.description) for cite in claim.trace]
    if len(set(places)) < len(places):
        yield f"The trace of {claim.title!r} repeats a step."


def _merges(kinds: Mapping[str, str], merges: Iterable[said.Merge]) -> Iterator[str]:
    for each, times in Counter(each for merge in merges for each in merge.candidates).items():
        if each not in kinds or times > 1:
            yield f"{each!r} is not the id of a candidate that can be merged, or is named twice."
    for merge in merges:
        if len({kinds[each] for each in merge.candidates if each in kinds}) > 1:
            yield f"These are different kinds of defect, so they stay apart: {', '.join(merge.candidates)}."


def _unseen(cite: said.Cite, witness: Witness) -> str | None:
    if cite.file not in witness.files:
        return f"There is no file {cite.file!r}."
    if cite.line > witness.files[cite.file].lines:
        return f"{cite.file}:{cite.line} does not exist: the file has {witness.files[cite.file].lines} lines."
    if witness.served.has(cite.file, cite.line):
        return None
    if not (spans := witness.pieces.of(cite.file, cite.line)):
        return f"You were not shown {cite.file}:{cite.line}. Read it first."
    line = witness.text[cite.file][cite.line - 1]
    if any(_holds_quote(line[start:end], cite.quote, witness.masker) for start, end in spans):
        return None
    at = line.find(cite.quote.partition(MASK)[0].strip())
    where = f" Read it with column={max(1, at - _BEFORE_QUOTE_CHARS)}." if at >= 0 else ""
    return f"The quote is not in the part of {cite.file}:{cite.line} that you were shown.{where}"


def _holds_quote(text: str, quote: str, masker: Masker) -> bool:
    quote = "".join(quote.split())
    forms = ("".join(each.split()) for each in (text, masker.text(text)))
    return any(quote in form and len(quote) >= min(_QUOTE_CHARS_MIN, len(form)) for form in forms)


def _misquoted(cite: said.Cite, witness: Witness) -> str | None:
    if _holds_quote(witness.text[cite.file][cite.line - 1], cite.quote, witness.masker):
        return None
    problem = f"{cite.file}:{cite.line} does not hold the quote {cite.quote[:80]!r}, or the quote is too short."
    # Only lines that were served: a refusal must not be a way to cite what was never read.
    lines = witness.text[cite.file]
    near = range(max(1, cite.line - _NEAR_LINES), min(len(lines), cite.line + _NEAR_LINES) + 1)
    served = (line for line in sorted(near, key=lambda n: abs(n - cite.line)) if witness.served.has(cite.file, line))
    holders = list(islice((line for line in served if _holds_quote(lines[line - 1], cite.quote, witness.masker)), 3))
    return f"{problem} It is on line {' and '.join(map(str, holders))}." if holders else problem


def _checks(checks: Iterable[said.Checked], witness: Witness) -> Iterator[str]:
    runs: Counter[int] = Counter()
    for check in checks:
        for path in check.paths:
            if not witness.served.count(path) and path not in witness.pieces.paths:
                yield f"A check names {path!r}, of which you were shown no line."
        if check.run is not None:
            runs[check.run] += 1
    for number, times in runs.items():
        if not 1 <= number <= witness.runs:
            yield f"A check cites run {number}, but you made {witness.runs} runs."
        elif times > 1:
            yield f"Run {number} is cited by {times} checks of one answer. Cite it once."


def _hunt(assignment: HuntUnits, hunt: said.Hunt, witness: Witness) -> Iterator[str]:
    own = {unit.handle: unit for unit in assignment.units}
    answered = Counter(handle for answer in hunt.answers for handle in answer.units)
    claimed = {handle for found in hunt.candidates for handle in found.units}
    if foreign := sorted((answered.keys() | claimed) - own.keys()):
        yield f"These units are not yours: {', '.join(foreign)}."
    if miscounted := [handle for handle in own if answered[handle] != 1]:
        yield f"Answer each of your units exactly once. You did not for: {', '.join(miscounted)}."
    for found in hunt.candidates:
        yield from _checks(found.checks, witness)
    for answer in hunt.answers:
        names = ", ".join(answer.units[:8])
        yield from _checks(answer.checks, witness)
        if answer.status != "not_reached" and not answer.checks:
            yield f"{names}: {answer.status} needs at least one check."
        if answer.status == "blocked" and not answer.unresolved:
            yield f"{names}: blocked needs `unresolved` to say what stopped you."
        if answer.status == "covered" and answer.unresolved:
            yield f"{names}: a unit with something unresolved is blocked, not covered."
        checked = {path for check in answer.checks for path in check.paths}
        for unit in (own[handle] for handle in answer.units if handle in own):
            if (answer.status == "candidate") != (unit.handle in claimed):
                yield f"{unit.handle}: a unit's status is candidate exactly when one of `candidates` names it."
            if answer.status != "covered":
                continue
            if unread := witness.served.lacks(unit.ranges):
                where = ", ".join(f"{each.path}:{each.first}-{each.last}" for each in unread[:5])
                yield f"{unit.handle} is not covered: you were not shown {where}."
            elif checked and checked.isdisjoint(paths_of(unit.ranges)):
                yield f"{unit.handle}: no check names its source, such as {unit.ranges[0].path}."


def _judgement(
    claim: said.Claim, submission: said.Validation | said.Review, witness: Witness, *, replayed: bool
) -> Iterator[str]:
    result = submission.result
    yield from _checks(result.checks, witness)
    if getattr(result, "claim", None) is None:
        yield from filter(None, (_unseen(cite, witness) for cite in claim.cites))
    if isinstance(result, said.Suspect) and not (result.validation_plan.local or result.validation_plan.deployment):
        yield "validation_plan needs `local` or `deployment`."
    if isinstance(result, said.Reject):
        if not result.ground:
            yield "A rejection needs `ground`: does_not_happen, harms_nobody or trusted."
        yield from filter(None, [trust.objection(result, claim, witness.trust, witness.facts, replayed)])
    if isinstance(result, said.Confirm):
        yield from _confirmation(result, witness)


def _confirmation(confirm: said.Confirm, witness: Witness) -> Iterator[str]:
    if witness.no_sandbox:
        yield f"Nothing can be confirmed without a sandbox ({witness.no_sandbox}). Use needs_validation."
    if LEVELS.index(confirm.severity.overall_severity) > LEVELS.index(confirm.severity.impact.score):
        yield "overall_severity is above the impact."
    yield from (
        f"{each.file_name!r} is no relative path." for each in confirm.code_changes if not is_path(each.file_name)
    )
    made = confirm.reproduction
    texts = (made.command, made.benign_input, made.hostile_input, made.ran_text, made.failure_text)
    whole = "\n".join((*texts, *(file.content for file in made.files)))
    if len(whole) > _REPRODUCTION_CHARS_MAX:
        yield f"The reproduction is longer than {_REPRODUCTION_CHARS_MAX} characters."
    if not all(map(is_prose, (made.command, made.ran_text, made.failure_text))):
        yield "The reproduction's command, ran_text and failure_text must not be blank."
    written = (file.content for file in made.files if file.content not in witness.shipped)
    if witness.masker.holds_distinctive("\n".join((*texts, *written))):
        yield "The reproduction holds a secret from the source. Have it read the value from the target instead."
