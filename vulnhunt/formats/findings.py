"""The rules of findings.json."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, get_args

import msgspec

from vulnhunt.formats import shapes
from vulnhunt.formats.documents import FINDINGS_LIMITS, size_errors
from vulnhunt.formats.records import LEVELS, ConditionKind, Record
from vulnhunt.formats.shapes import FINGERPRINT, PATH, POSINT, PROSE, STRING, Rule, Shape, array, members, one_of

ITEM_BYTES_MAX = 1 << 20
SET_BYTES_MAX = 5 << 20


def findings_errors(document: object) -> tuple[str, ...]:
    """What is wrong with a decoded findings.json: the first 100 errors, each starting with its place."""
    return shapes.located(_FINDINGS(document))


def record_errors(record: Record) -> tuple[str, ...]:
    """What would keep this record out of findings.json."""
    plain = msgspec.to_builtins(record)
    return shapes.located(_record(plain) or size_errors(plain))


def _set_of(item: Shape, *rules: Rule, least: int = 1) -> Shape:
    return array(item, least=least, distinct=True, rules=(_small_enough, *rules))


def _small_enough(items: Any) -> Iterable[str]:
    sizes = [_measure(item) for item in items]
    for index, size in enumerate(sizes):
        if size > ITEM_BYTES_MAX:
            yield f"[{index}]: measures {size:,} bytes, and the limit is {ITEM_BYTES_MAX:,}"
    if sum(sizes) > SET_BYTES_MAX:
        yield f": measures {sum(sizes):,} bytes, and the limit is {SET_BYTES_MAX:,}"


def _measure(item: Any) -> int:
    """The format's size of a string or of an object of scalars: compact JSON, and 7 bytes for each value."""
    try:
        compact = msgspec.json.encode(item)
    except UnicodeEncodeError:
        compact = json.dumps(item, ensure_ascii=False).encode(errors="backslashreplace")
    return len(compact) + 7 * (1 + len(item) if isinstance(item, dict) else 1)


def _runs_from_entry_to_sink(trace: Any) -> Iterable[str]:
    if len(trace) == 1:
        if trace[0]["kind"] == "propagation":
            yield "[0].kind: a single step must be an entrypoint or a sink"
        return
    for index, wanted in enumerate(("entrypoint", *["propagation"] * (len(trace) - 2), "sink")):
        if trace[index]["kind"] != wanted:
            yield f"[{index}].kind: must be {wanted}, as a trace runs from one entrypoint to one sink"


def _within_impact(severity: Any) -> Iterable[str]:
    if LEVELS.index(severity["overall_severity"]) > LEVELS.index(severity["impact"]["score"]):
        yield f".overall_severity: must not be above the impact, which is {severity['impact']['score']}"


def _has_a_plan(plan: Any) -> Iterable[str]:
    if not plan:
        yield ': needs a "local" or a "deployment" plan'


_PLACE = {"file": PATH, "line": POSINT, "description": PROSE}
_STEP = members({"kind": one_of(("entrypoint", "propagation", "sink")), "scope": PROSE, **_PLACE})
_SCORE = members({"score": one_of(LEVELS), "reason": PROSE})
_COMMON = {
    "verdict": STRING,
    "fingerprint": FINGERPRINT,
    "title": PROSE,
    "description": PROSE,
    "trace": _set_of(_STEP, _runs_from_entry_to_sink),
    "evidence": _set_of(members(_PLACE)),
}
_CONFIRMED = {
    "root_cause": PROSE,
    "intended_behavior": PROSE,
    "conditions": _set_of(members({"kind": one_of(get_args(ConditionKind)), "description": PROSE}), least=0),
    "execution": members(
        {
            "attacker_perspective": PROSE,
            "payloads": _set_of(STRING),
            "instructions": array(PROSE, least=1),
            "observed_result": PROSE,
        }
    ),
    "remediation": members(
        {"strategy": PROSE}, {"code_changes": array(members({"file_name": PATH, "fixed_code": STRING}))}
    ),
    "severity": members(
        {"likelihood": _SCORE, "impact": _SCORE, "overall_severity": one_of(LEVELS)}, rules=(_within_impact,)
    ),
    "confidence": members({"score": one_of(("low", "medium", "high")), "reason": PROSE}),
}
_NEEDS_VALIDATION = {
    "claimed_root_cause": PROSE,
    "blockers": _set_of(PROSE),
    "validation_plan": members({}, {"local": PROSE, "deployment": PROSE}, rules=(_has_a_plan,)),
}
_BY_VERDICT = {
    "confirmed": members(_COMMON | _CONFIRMED),
    "needs_validation": members(_COMMON | _NEEDS_VALIDATION),
    "rejected": members(_COMMON | {"claimed_root_cause": PROSE, "reason": PROSE}),
}
_HAS_VERDICT = members({"verdict": one_of(tuple(_BY_VERDICT))}, closed=False)


def _record(value: Any) -> Sequence[str]:
    return _HAS_VERDICT(value) or _BY_VERDICT[value["verdict"]](value)


_FINDINGS = array(_record, most=FINDINGS_LIMITS.root_items, rules=(shapes.sorted_by("fingerprint"),))
