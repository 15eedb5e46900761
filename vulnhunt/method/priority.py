"""How soon a person should read a lead: by what its kind can do at worst, who can reach it, and what was tried.

The gate reads `worst`, `traced` and `tried`, so in doubt each takes the value that stops it.
"""

import re

from vulnhunt.formats.records import LEVELS, NeedsValidation, rank_of
from vulnhunt.formats.run import Urgency
from vulnhunt.method.state.rows import Derivation, Reach
from vulnhunt.method.target.weaknesses import advice_on, family_of, is_setting, worst_of

_CAN = {
    "critical": "can give away the server, its data or any account",
    "high": "can defeat a control in full",
    "medium": "has a narrow reach",
    "low": "does little harm by itself",
}
_ACCESS = {"anonymous": 0, "signed_in": 1, "privileged": 2}
_FOR_ADMINISTRATORS = re.compile("admin|superuser|staff", re.IGNORECASE)

# For a lead of which only a title and a place are left.
UNKNOWN = Urgency(
    priority="P2", reason="Its record is not at hand, so its kind is not known.", worst="high", traced=True, tried=False
)


def urgency_of(
    lead: NeedsValidation,
    cwe: int | None,
    reach: Reach | None = None,
    derived: Derivation | None = None,
    fix: str | None = None,
) -> Urgency:
    """Only the built-in analyst's own trial counts as tried: a model's account of a run is not checked."""
    worst = worst_of(cwe)
    # A trace starts at outside input, unless it is the one place of a setting or a committed key.
    claimed = not is_setting(family_of(cwe)) or (reach is not None and len(lead.trace) > 1)
    traced = derived.traced if derived else claimed
    tried = bool(derived and derived.held)
    if tried:
        known = "Hostile input was run as far as the sink, and the boundary held."
    else:
        known = "Outside input is traced to the sink." if traced else "No outside input is traced to it."
    barrier, who = _barrier(reach)
    # A traced, untried lead of a high kind that anyone can reach is P1. The others are some steps away from that.
    steps = LEVELS.index("high") - LEVELS.index(worst) + (barrier if traced else 2) + 2 * tried
    if derived and derived.unsure and not tried:
        steps, known = max(steps, 1), "Outside input may reach the sink, but a step of the trace is in doubt."
    return Urgency(
        priority="P1" if steps <= 0 else "P2" if steps == 1 else "P3",
        reason=f"At worst this kind of defect {_CAN[worst]}. {known} {who}".strip(),
        worst=worst,
        traced=traced,
        tried=tried,
        route=reach.route if reach else "",
        guards=reach.guards if reach else (),
        advice=fix or advice_on(family_of(cwe)),
    )


def lead_rank(urgency: Urgency | None) -> tuple[str, bool, int, bool]:
    """For sorting. Within a priority: what is traced, then the worst kind, then what has no guard."""
    urgency = urgency or UNKNOWN
    return urgency.priority, not urgency.traced, rank_of(urgency.worst), bool(urgency.guards)


def privilege(access: str, reach: Reach | None) -> int:
    """How much an attacker needs, from 0 for nothing. Where the finder does not say, the entry point's guards do."""
    return _ACCESS.get(access, _barrier(reach)[0] if reach else _ACCESS["signed_in"])


def _barrier(reach: Reach | None) -> tuple[int, str]:
    """How many steps of priority it costs to reach the entry point, and why."""
    if reach is None:
        return 0, ""
    if reach.is_local:
        return 1, "It takes a caller or a local user that passes on such input."
    if any(map(_FOR_ADMINISTRATORS.search, reach.guards)):
        return 2, "Its guard seems to admit only administrators."
    return (1, "A guard limits who can reach it.") if reach.guards else (0, "Anyone may be able to reach it.")
