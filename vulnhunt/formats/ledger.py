"""The rules of coverage-ledger.json."""

from collections.abc import Iterable
from typing import Any, get_args

import msgspec

from vulnhunt.formats import shapes
from vulnhunt.formats.documents import LEDGER_LIMITS, size_errors
from vulnhunt.formats.shapes import array, located, members, nullable, one_of, quoted, repeats, sorted_by
from vulnhunt.formats.units import PriorStatus, Refs, Unit

_LABELS = ("surface", "boundary", "subsystem", "attack_class")

# What each status demands: True for something, False for nothing, None for either.
_STATE = ("agent_id", "reviewed_paths", "local_checks", "result_fingerprints", "unresolved")
_DEMANDS = {
    "planned": (False, False, False, False, False),
    "not_applicable": (False, False, False, False, True),
    "out_of_scope": (False, False, False, False, True),
    "deferred": (False, False, False, False, True),
    "in_progress": (True, False, False, False, False),
    "blocked": (True, True, True, False, True),
    "covered": (True, True, True, False, False),
    "candidate": (True, True, True, True, None),
}


def ledger_errors(document: object) -> tuple[str, ...]:
    """What is wrong with a decoded coverage-ledger.json: the first 100 errors, each starting with its place."""
    return located(_LEDGER(document))


def unit_errors(unit: Unit) -> tuple[str, ...]:
    """What is wrong with this unit alone. Between units, ids and sets of labels must also be distinct."""
    plain = msgspec.to_builtins(unit)
    return located(_UNIT(plain) or size_errors(plain))


def labels_of(unit: Any) -> tuple[str | None, ...]:
    """The five labels of a decoded unit, which no other unit may share."""
    return tuple(map(unit.get, (*_LABELS, "lifecycle")))


def _artifact_fits_method(check: Any) -> Iterable[str]:
    folder = f"agents/{check['agent_id']}/artifacts/"
    if check["method"] == "source" and check["artifact"] is not None:
        yield ".artifact: must be null for a source check"
    if check["method"] == "local" and not (check["artifact"] or "").startswith(folder):
        yield f".artifact: a local check needs a file in {folder}"


def _state_fits_status(work: Any) -> Iterable[str]:
    for key, wanted in zip(_STATE, _DEMANDS[work["status"]], strict=True):
        if wanted is not None and bool(work[key]) != wanted:
            nothing = "null" if key == "agent_id" else "empty"
            yield f".{key}: must {'not ' if wanted else ''}be {nothing} when the status is {work['status']}"


def _paths_are_those_checked(work: Any) -> Iterable[str]:
    checked = {path for check in work["local_checks"] for path in check["reviewed_paths"]}
    if odd := checked.symmetric_difference(work["reviewed_paths"]):
        yield f".reviewed_paths: must be exactly the paths of its checks, but they differ on {quoted(min(odd))}"


def _id_fits_refs(unit: Any) -> Iterable[str]:
    if ("lifecycle" in unit) != ("lifecycle" in unit["canonical_refs"]):
        yield ".lifecycle: must be on both the unit and its canonical_refs, or on neither"
    if unit["coverage_id"] != (wanted := Refs(**unit["canonical_refs"]).coverage_id):
        yield f".coverage_id: must be its canonical_refs, encoded: {quoted(wanted)}"


def _blocks_are_excluded_once(unit: Any) -> Iterable[str]:
    taken = set(unit["selected_companion_blocks"])
    for index, exclusion in enumerate(unit["excluded_blocks"]):
        if exclusion["block"] in taken:
            yield f".excluded_blocks[{index}].block: {quoted(exclusion['block'])} is already selected or excluded"
        taken.add(exclusion["block"])


def _each_attempt_is_fresh(unit: Any) -> Iterable[str]:
    """The archived attempts and then the unit itself: each comes in a later wave, with new owner and evidence."""
    wave = 0
    owners: set[str] = set()
    artifacts: set[str] = set()
    for number, work in enumerate((*unit["attempts"], unit)):
        place = "" if work is unit else f".attempts[{number}]"
        if work["wave"] <= wave:
            yield f"{place}.wave: must be later than that of the attempt before it, {wave}"
        if work["agent_id"] in owners:
            yield f"{place}.agent_id: {work['agent_id']} owned an earlier attempt"
        for index, check in enumerate(work["local_checks"]):
            if check["agent_id"] in owners:
                yield f"{place}.local_checks[{index}].agent_id: {check['agent_id']} owned an earlier attempt"
            if check["artifact"] in artifacts:
                yield f"{place}.local_checks[{index}].artifact: already belongs to an archived check"
            if check["artifact"] and work is not unit:
                artifacts.add(check["artifact"])
        wave = work["wave"]
        owners.add(work["agent_id"])


def _labels_are_distinct(units: Any) -> Iterable[str]:
    return (f"[{index}]: has the same labels as unit {first}" for index, first in repeats(map(labels_of, units)))


_PATHS = array(shapes.PATH, least=1, distinct=True)
_CHECK = members(
    {
        "agent_id": shapes.AGENT,
        "reviewed_paths": _PATHS,
        "invariant": shapes.TEXT,
        "method": one_of(("source", "local")),
        "result": shapes.TEXT,
        "artifact": nullable(shapes.PATH),
    },
    closed=False,
    rules=(_artifact_fits_method,),
)
_WORK = {
    "wave": shapes.POSINT,
    "agent_id": nullable(shapes.AGENT),
    "reviewed_paths": array(shapes.PATH, distinct=True),
    "local_checks": array(_CHECK),
    "result_fingerprints": array(lambda value: shapes.FINGERPRINT(value) or shapes.TEXT(value), distinct=True),
    "unresolved": array(shapes.TEXT, distinct=True),
}
_WORK_RULES = (_state_fits_status, _paths_are_those_checked)
_ATTEMPT = members(
    {**_WORK, "status": one_of(("covered", "candidate", "blocked")), "reassignment_reason": shapes.TEXT},
    closed=False,
    rules=_WORK_RULES,
)
_UNIT = members(
    {
        "coverage_id": shapes.STRING,
        "canonical_refs": members(dict.fromkeys(_LABELS, shapes.REF), {"lifecycle": shapes.REF}),
        **dict.fromkeys(_LABELS, shapes.TEXT),
        "starting_paths": _PATHS,
        "ordinary_attack_class_block": nullable(shapes.TEXT),
        "selected_companion_blocks": array(shapes.TEXT, distinct=True),
        "excluded_blocks": array(members({"block": shapes.TEXT, "reason": shapes.TEXT}, closed=False)),
        "prior_status": one_of(get_args(PriorStatus)),
        "attempts": array(_ATTEMPT),
        "status": one_of(tuple(_DEMANDS)),
        **_WORK,
    },
    {"lifecycle": shapes.TEXT},
    closed=False,
    rules=(_id_fits_refs, _blocks_are_excluded_once, *_WORK_RULES, _each_attempt_is_fresh),
)
_LEDGER = array(_UNIT, most=LEDGER_LIMITS.root_items, rules=(sorted_by("coverage_id"), _labels_are_distinct))
