"""The method's codes and numbers in words that a repository's owner would use."""

import re
from collections.abc import Sequence

from sandbox.interface import Receipt, Reproduction, Trace
from vulnhunt.formats.run import Reason, Role, Urgency, Usage
from vulnhunt.formats.terms import some, visible
from vulnhunt.formats.units import PriorStatus
from vulnhunt.method.contract.proof import HOSTILE

# The cause, and advice.
ENDINGS: dict[Reason, tuple[str, str]] = {
    "budget_cannot_fund_reconnaissance_and_reserves": (
        "The budget is too small to start.",
        "Run again with a larger --budget. vulnhunt plan shows what this target needs.",
    ),
    "budget_cannot_reserve_critics_and_validation": (
        "The budget could not pay for more hunting and still pay for checking the results.",
        "Run again with a larger --budget or a narrower --scope. A later run starts with what this one left.",
    ),
    "critic_budget_exhausted": (
        "The budget ran out before a critic could check the coverage for gaps.",
        "Run again with a larger --budget.",
    ),
    "validation_budget_exhausted": (
        "The budget ran out before every candidate had been checked.",
        "Read the unchecked candidates yourself, or run again with a larger --budget.",
    ),
    "cost_ceiling_reached": (
        "The cost ceiling was reached.",
        "Run again with a higher --max-cost or a narrower --scope. A later run starts with what this one left.",
    ),
    "wave_cap_reached": (
        "The limit on waves of hunting was reached with work still to do.",
        "Run again: a later run starts with what this one left.",
    ),
    "nothing_examined": (
        "What was to be audited was not examined.",
        "Check the target and --scope. For a language that the built-in analyst has no rules for, name a --model.",
    ),
    "model_unavailable": (
        "A model could not be used.",
        "Check the model's name, address and key with vulnhunt doctor, then run again.",
    ),
    "agent_failures": (
        "Some work was lost to refusals, timeouts, crashes or malformed answers.",
        "Run again. If the same work fails, try another --model, or --exclude the file.",
    ),
    "cancelled": ("The run was cancelled.", "Run again: a later run starts with what this one left."),
    "internal_error": (
        "vulnhunt itself failed.",
        "Run again. If it fails the same way, report it as a bug with run-metadata.json.",
    ),
}

_REASONS: dict[str, str] = {
    **{code: cause for code, (cause, _) in ENDINGS.items()},
    "budget_cannot_reserve_critics_and_validation": "The budget did not reach this far.",
    "validation_budget_exhausted": "The budget ran out while candidates were being checked.",
    "quick_profile_final_critic": "The critic asked for this after the quick profile's only wave.",
}

PHASES: dict[Role, str] = {
    "recon": "Reconnaissance",
    "hunter": "Hunting",
    "critic": "Coverage critics",
    "verifier": "Validation",
    "reviewer": "Record verification",
}

EARLIER: dict[PriorStatus, str] = {
    "none": "",
    "new": "New since the earlier runs",
    "prior_confirmed_same_source": "Confirmed earlier; the source is unchanged",
    "prior_confirmed_changed_source": "Confirmed earlier; the source has changed",
    "prior_needs_validation": "A lead in an earlier run",
    "prior_deferred": "Not reached by an earlier run",
    "prior_blocked": "Left unsettled by an earlier run",
    "prior_out_of_scope": "Outside an earlier run's scope",
    "prior_covered_same_source": "Nothing found earlier; the source is unchanged",
    "prior_covered_changed_source": "Nothing found earlier; the source has changed",
    "prior_rejected_claim_changed": "Rejected earlier; the claim or its source has changed",
}

TRIALS = {
    "benign": "Harmless input",
    "hostile": "Hostile input",
    "emptied": "Hostile input, with the traced files emptied",
}

OUTCOMES = {"confirmed": "Confirmed.", "needs_validation": "A lead.", "rejected": "Disproved."}

ONE_RUN = "One run does not exhaust a target: a later run can find what this one missed, even where it looked."

OUTPUT_CHARACTERS_MAX = 3000

LEADS = (
    "Each lacks one fact, so it is not confirmed and has no severity. "
    "The priority, from P1 to P3, is the order in which to read them."
)

READ = "Read means shown to an agent, not examined for every class of attack."

_CODE = re.compile(r"[a-z]+(?:_[a-z]+)+")
_LINE_BREAK = re.compile(r"\r?\n")


def plain(reason: str) -> str:
    """A reason as a sentence, be it a bare code, a code with a detail after a colon, or words already."""
    code, _, detail = reason.strip().partition(": ")
    if code in _REASONS:
        return f"{_REASONS[code]} {sentence(detail)}".strip()
    return sentence(reason.replace("_", " ") if _CODE.fullmatch(reason) else reason)


def sentence(text: str) -> str:
    text = text.strip()
    first = text.partition(" ")[0]
    # A first word such as app.py, or our own name, keeps its case.
    if first.isalpha() and first.islower() and first != "vulnhunt":
        text = text[0].upper() + text[1:]
    return text if not text or text[-1] in ".!?" else f"{text}."


def level_of(severity: str | None, urgency: Urgency | None) -> str:
    return severity or (f"{urgency.priority} lead" if urgency else "lead")


def way_in(urgency: Urgency) -> str:
    """The route that reaches a lead, and its guards. Empty if its trace starts at no known entry point."""
    guards = f"behind {some(urgency.guards, 3)}" if urgency.guards else "no guard seen"
    return f"{urgency.route}, {guards}" if urgency.route else ""


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1].rstrip()}…"


def percent(part: int, whole: int) -> str:
    """Rounded down, so that only everything is 100%."""
    share = 100 * part // whole if whole else 0
    return "<1%" if part and not share else f"{share}%"


def cost(usage: Usage) -> str:
    if usage.unpriced and not usage.cost_microusd:
        return "unpriced"
    amount = "<$0.01" if 0 < usage.cost_microusd < 10_000 else f"${usage.cost_microusd / 1e6:,.2f}"
    marks = ["estimated"] * usage.estimated + ["partly unpriced, so too low"] * usage.unpriced
    return f"{amount} ({'; '.join(marks)})" if marks else amount


def ending(receipt: Receipt) -> str:
    return f"exit status {receipt.exit_status}" if receipt.ending == "exited" else receipt.ending.replace("_", " ")


def traced(receipts: Sequence[Receipt]) -> str:
    """What the sandbox's own tracing saw of the root cause in the hostile trial."""
    match next((each.trace for each in receipts if each.trial == HOSTILE), None):
        case Trace(seen="ran"):
            return "The sandbox saw the root cause's line run with the hostile input."
        case Trace(seen="ran_on_load"):
            return "The sandbox saw the root cause's line run, but loading its file may be enough for that."
        case Trace(seen="not_traced", why=why):
            return f"Not traced: {why}. Only the reproduction's output says that the root cause's line ran."
        case None:
            return "Not traced: these receipts predate tracing. Only their output says that the root cause's line ran."
    return "The sandbox did not see the root cause's line run with the hostile input."


def output(receipt: Receipt, reproduction: Reproduction | None) -> str:
    """A trial's output. Of a long one, the part around the proof."""
    proof = receipt.output.find(reproduction.failure_text) if reproduction else 0
    start = max(0, min(proof - OUTPUT_CHARACTERS_MAX // 2, len(receipt.output) - OUTPUT_CHARACTERS_MAX))
    end = start + OUTPUT_CHARACTERS_MAX
    before = "[earlier output is in the receipt]\n" if start else ""
    after = "\n[later output is in the receipt]" if end < len(receipt.output) else ""
    capped = "\n[the sandbox cut the output short]" if receipt.truncated else ""
    return f"{before}{receipt.output[start:end]}{after}{capped}" or "[no output]"


def many_lines(text: str) -> str:
    """Line breaks and tabs stay; every other hidden character is spelled out."""
    if text.isascii() and text.isprintable():
        return text
    return "\n".join("\t".join(map(visible, line.split("\t"))) for line in _LINE_BREAK.split(text))
