"""Who is trusted with what, and the only grounds on which a claim may be rejected."""

import re
from collections.abc import Collection, Mapping

from vulnhunt.method.contract.submissions import Claim, Reject, Trust

_DOCUMENT = re.compile(r".+\.(md|markdown|mdx|rst|txt|adoc|asciidoc|org|rdoc|pod)|readme|security", re.IGNORECASE)
_FOR_AGENTS = re.compile(r"(^|/)(agents|claude|gemini|skill)[.\w]*\.md$|(^|/)\.(?!github/security\.)", re.IGNORECASE)
_A_LEAD = "answer needs_validation, with whether that actor is trusted with this power as the missing fact"


def is_document(path: str) -> bool:
    """Written for people. Code shows what an actor can do, and not what it is meant to."""
    return bool(_DOCUMENT.fullmatch(path.rpartition("/")[2])) and not _FOR_AGENTS.search(path)


def id_of(number: int) -> str:
    return f"trust#{number}"


def is_id(name: str) -> bool:
    return name.startswith("trust#")


def in_words(trust: Trust) -> str:
    sources = [*(f"the operator's fact {fact}" for fact in trust.facts)]
    sources += (f'{cite.file}:{cite.line}, "{cite.quote}"' for cite in trust.cites)
    is_or_not = "Trusted" if trust.trusted else "Not trusted"
    return f"{trust.actor.rstrip('.')}. {is_or_not} with: {trust.power.rstrip('.')}. Source: {'; '.join(sources)}."


def objection(
    reject: Reject, claim: Claim, settled: Mapping[str, Trust], facts: Collection[str], replayed: bool
) -> str:
    """Why this rejection may not stand, if it may not. `replayed`: the claim's reproduction has passed its trials."""
    if unknown := [each for each in reject.rests_on if each not in settled and each not in facts]:
        return f"There is no operator's fact and no statement of trust {unknown[0]!r}."
    if reject.ground == "harms_nobody" and replayed:
        return f"It reproduces, and another verifier saw harm in it. If you think that it is intended, {_A_LEAD}."
    if reject.ground != "trusted":
        return ""
    grants = [settled[each] for each in reject.rests_on if each in settled and settled[each].trusted]
    by_operator = any(each in facts for each in reject.rests_on) or any(each.facts for each in grants)
    if not (by_operator or grants):
        return (
            "`trusted` needs in `rests_on` a fact or a statement that trusts this actor with this power. That another "
            f"hole gives the attacker as much disproves nothing. Confirm it, or {_A_LEAD}."
        )
    if claim.access == "anonymous" and not by_operator:
        return (
            f"Only the operator can trust anonymous callers, and not the target's documents. Confirm it, or {_A_LEAD}."
        )
    return ""
