"""How soon a person should read a lead: by what its kind can do at worst, who can reach it, and what was tried.

The gate reads `worst`, `traced` and `tried`, so in doubt each takes the value that stops it.
"""

from typing import Literal

from vulnhunt.formats.records import LEVELS, Level, NeedsValidation
from vulnhunt.formats.run import Urgency
from vulnhunt.method.state.rows import Derivation, Reach
from vulnhunt.method.target.weaknesses import advice_on, family_of, is_setting, worst_of

_CAN = {
    "critical": "can give away the server, its data or any account",
    "high": "can defeat a control in full",
    "medium": "has a narrow reach",
    "low": "does little harm by itself",
}

# For a lead of which only a title and a place are left.
UNKNOWN = Urgency(
    priority="P2", reason="Its record is not at hand, so its kind is not known.", worst="high", traced=True, tried=False
)


def urgency_of(
    lead: NeedsValidation, cwe: int | None, reach: Reach | None = None, derived: Derivation | None = None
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
    return Urgency(
        priority=_priority(worst, reach, traced=traced, tried=tried),
        reason=f"At worst this kind of defect {_CAN[worst]}. {known} {_who(reach)}".strip(),
        worst=worst,
        traced=traced,
        tried=tried,
        route=reach.route if reach else "",
        guards=reach.guards if reach else (),
        advice=derived.fix if derived else advice_on(family_of(cwe)),
    )


def _priority(worst: Level, reach: Reach | None, *, traced: bool, tried: bool) -> Literal["P1", "P2", "P3"]:
    """A traced, untried lead of a high kind that anyone can reach is P1. Each thing that it lacks costs a step."""
    steps = LEVELS.index("high") - LEVELS.index(worst)
    steps += bool(reach and (reach.guards or reach.is_local) and traced) + (not traced) + 2 * tried
    steps = max(steps, int(not traced))
    return "P1" if steps <= 0 else "P2" if steps == 1 else "P3"


def _who(reach: Reach | None) -> str:
    if reach is None:
        return ""
    if reach.is_local:
        return "It takes a caller or a local user that passes on such input."
    return "A guard limits who can reach it." if reach.guards else "No guard was seen on its entry point."
