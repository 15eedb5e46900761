"""A failing case for each rule of the two formats, as numbered in docs/run-folder.md.

Each case makes one change to a valid file, and names the place that the error must point to.
"""

import copy
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.runs import make_run
from vulnhunt.formats import documents
from vulnhunt.formats.findings import findings_errors, record_errors
from vulnhunt.formats.ledger import ledger_errors, unit_errors

GONE = object()
RUN = make_run(confirmed=1)
RECORDS = {record.verdict: json.loads(msgspec.json.encode(record)) for record in RUN.findings}
CONFIRMED, LEAD, REJECTED = RECORDS["confirmed"], RECORDS["needs_validation"], RECORDS["rejected"]
STEP = CONFIRMED["trace"][0]


def check(agent, artifact=None):
    return {
        "agent_id": agent,
        "reviewed_paths": ["a.py"],
        "invariant": "Input is data.",
        "method": "local" if artifact else "source",
        "result": "It is.",
        "artifact": artifact and f"agents/{agent}/artifacts/{artifact}",
    }


def work(wave, owner, *checks):
    return {
        "wave": wave,
        "status": "covered",
        "agent_id": owner,
        "reviewed_paths": ["a.py"],
        "local_checks": list(checks),
        "result_fingerprints": [],
        "unresolved": [],
    }


LABELS = {"surface": "GET /é!", "boundary": "b", "subsystem": "s", "attack_class": "c"}
UNIT = {
    "coverage_id": "GET%20%2F%C3%A9%21::b::s::c",
    "canonical_refs": dict(LABELS),
    **LABELS,
    "starting_paths": ["a.py"],
    "ordinary_attack_class_block": "c",
    "selected_companion_blocks": ["web"],
    "excluded_blocks": [{"block": "c", "reason": "Not here."}],
    "prior_status": "new",
    "attempts": [
        {**work(1, "h1", check("h1"), check("v1", "old.txt")), "reassignment_reason": "Too shallow."},
        {**work(3, "h2", check("h2")), "reassignment_reason": "Again."},
    ],
    **work(4, "h3", check("v1", "new.txt"), check("v1", "new.txt")),
}
UNOWNED = {**UNIT, "status": "planned", "agent_id": None, "reviewed_paths": [], "local_checks": []}
DEFERRED = {**UNOWNED, "status": "deferred", "unresolved": ["No budget."]}
STARTED = {**UNOWNED, "status": "in_progress", "agent_id": "h3"}
CANDIDATE = {**UNIT, "status": "candidate", "result_fingerprints": ["f1"]}
BLOCKED = {**UNIT, "status": "blocked", "unresolved": ["Needs a proxy."]}


def changed(item, place, value):
    item = parent = copy.deepcopy(item)
    *path, last = (int(key) if key.isdigit() else key for key in place.split("."))
    for key in path:
        parent = parent[key]
    if value is GONE:
        del parent[last]
    else:
        parent[last] = value
    return item


def errors_of(base, document):
    return (findings_errors if "verdict" in base else ledger_errors)(document)


def named(surface, encoded):
    return changed(
        {**UNIT, "surface": surface, "coverage_id": f"{encoded}::b::s::c"}, "canonical_refs.surface", surface
    )


def each(rule, base, place, *values, error=None):
    spelled = "".join(f"[{key}]" if key.isdigit() else f".{key}" for key in place.split("."))
    return [(rule, base, place, value, spelled if error is None else error) for value in values]


def missing(rule, base, keys, under=""):
    return [(rule, base, under + key, GONE, f'the key "{key}" is missing') for key in keys]


CASES = [
    *each(6, CONFIRMED, "execution.instructions", ["Run it."] * 1001),
    *each(7, LEAD, "title", "\u3164", "\u034f\ufe0f", "\U000e0100"),
    *each(8, LEAD, "title", " \t", "\x85\xa0\u2003\u3000"),
    *each(9, UNIT, "surface", " a", "a\n", "a\ufeff", "\u3000a"),
    *each(10, LEAD, "evidence.0.file", "a\x7fb", "a\u0600b", "a\u2028b", "a\u2029b", "a\u3164b"),
    *each(11, LEAD, "title", "", "\x00", "\u200b", "a\ud800", 5),
    *each(12, UNIT, "surface", "a" * 4097, "😀" * 2049),
    *each(13, UNIT, "canonical_refs.surface", "a" * 1025, "😀" * 513, "e\u0301", "a\nb"),
    *each(14, LEAD, "evidence.0.file", "", " a", "a\ud800", "a\\b", "c:a", "/a", "~/a"),
    *each(15, LEAD, "evidence.0.file", ".", "..", "./a", "a/../b", "a/", "a//b", "a./b", "a /b"),
    *each(16, LEAD, "evidence.0.file", "CON", "a/nul.txt", "aux/a", "com1", "LPT²", "cloc\u212a$", "conout$.x"),
    *each(17, LEAD, "fingerprint", "", "-a", "a\n", "a#", "a%", "a b", "é"),
    *each(18, STARTED, "agent_id", "", "Hunter", "_a", "a" * 65, "con", "lpt9", "a\n"),
    *each(19, LEAD, "evidence.0.line", 0, -1, 1.5, True, "1", float("inf"), 10**400),
    *each(21, LEAD, "verdict", "likely", None, []),
    *each(21, LEAD, "notes", "x", error='"notes" is not allowed'),
    *each(21, CONFIRMED, "severity.impact.cvss", 9, error='"cvss" is not allowed'),
    *each(21, LEAD, "validation_plan.local", None),
    *missing(22, REJECTED, ("verdict", "fingerprint", "title", "description", "trace", "evidence")),
    *missing(23, CONFIRMED, CONFIRMED.keys() - REJECTED.keys()),
    *missing(24, LEAD, ("claimed_root_cause", "blockers", "validation_plan")),
    *missing(25, REJECTED, ("claimed_root_cause", "reason")),
    *each(25, LEAD, "severity", CONFIRMED["severity"], error='"severity" is not allowed'),
    *each(26, LEAD, "trace", [], [STEP, STEP], "x"),
    *each(26, LEAD, "trace.1.kind", "middle"),
    *missing(26, LEAD, STEP, "trace.0."),
    *each(27, REJECTED, "trace", [{**STEP, "kind": "propagation"}]),
    *each(27, LEAD, "trace.0.kind", "sink"),
    *each(27, LEAD, "trace.1.kind", "entrypoint"),
    *each(27, LEAD, "trace.2.kind", "propagation"),
    *each(28, LEAD, "evidence", [], LEAD["evidence"] * 2, [STEP]),
    *each(29, CONFIRMED, "conditions", [{"kind": "luck", "description": "x"}], CONFIRMED["conditions"] * 2),
    *each(30, CONFIRMED, "execution.payloads", [], ["a", "a"], [1]),
    *each(30, CONFIRMED, "execution.instructions", [], [" "]),
    *missing(30, CONFIRMED, CONFIRMED["execution"], "execution."),
    *missing(31, CONFIRMED, ["strategy"], "remediation."),
    *each(31, CONFIRMED, "remediation.code_changes.0.file_name", "/etc/a"),
    *each(32, CONFIRMED, "severity.likelihood.score", "HIGH", 3),
    *missing(32, CONFIRMED, CONFIRMED["severity"], "severity."),
    *each(33, CONFIRMED, "severity.overall_severity", "critical"),
    *each(34, CONFIRMED, "confidence.score", "critical"),
    *each(35, LEAD, "blockers", [], ["a", "a"], [""]),
    *each(35, LEAD, "validation_plan", {}),
    *each(
        36,
        LEAD,
        "evidence",
        [{"file": "a", "line": 1, "description": "d"}, {"description": "d", "line": 1.0, "file": "a"}],
    ),
    *each(36, CONFIRMED, "execution.payloads", ["x" * (2**20 - 8)], [letter * 10**6 for letter in "abcdef"]),
    *missing(38, UNIT, UNIT),
    *each(39, UNIT, "canonical_refs.extra", "x", error='"extra" is not allowed'),
    *each(40, UNIT, "boundary", None, ""),
    *each(40, UNIT, "lifecycle", None),
    *each(41, UNIT, "lifecycle", "startup"),
    *each(41, UNIT, "canonical_refs.lifecycle", "startup", error=".lifecycle"),
    *missing(41, UNIT, LABELS, "canonical_refs."),
    *each(42, UNIT, "coverage_id", "GET%20%2f%c3%a9%21::b::s::c", "GET%20%2F%C3%A9!::b::s::c", "x"),
    *each(45, UNIT, "starting_paths", [], ["a", "a"], ["../a"]),
    *each(45, UNIT, "ordinary_attack_class_block", ""),
    *each(45, UNIT, "selected_companion_blocks", ["a", "a"]),
    *each(
        46, UNIT, "excluded_blocks", UNIT["excluded_blocks"] * 2, [{"block": "web", "reason": "r"}], [{"block": "x"}]
    ),
    *each(47, UNIT, "prior_status", "prior_rejected", None),
    *each(48, UNOWNED, "wave", 0),
    *each(48, UNIT, "reviewed_paths", ["a.py", "a.py"]),
    *each(48, CANDIDATE, "result_fingerprints", ["f", "f"], ["a b"], ["f" * 4097]),
    *each(48, BLOCKED, "unresolved", ["a", "a"], [" a"]),
    *missing(49, UNIT, check("a"), "local_checks.0."),
    *each(49, UNIT, "local_checks.0.method", "dynamic"),
    *each(49, UNIT, "local_checks.0.reviewed_paths", []),
    *each(50, UNIT, "local_checks.0.artifact", None, "agents/h3/artifacts/a", "agents/v1/artifacts/", "a.txt"),
    *each(50, UNIT, "local_checks.0.method", "source", error=".local_checks[0].artifact"),
    *each(51, UNIT, "reviewed_paths", ["a.py", "b.py"], ["b.py"]),
    *each(52, UNIT, "status", "done"),
    *each(52, UNOWNED, "agent_id", "h3"),
    *each(52, UNOWNED, "unresolved", ["a"]),
    *each(52, UNOWNED, "status", "deferred", "out_of_scope", "not_applicable", error=".unresolved"),
    *each(52, DEFERRED, "agent_id", "h3"),
    *each(52, DEFERRED, "result_fingerprints", ["f"]),
    *each(52, STARTED, "agent_id", None),
    *each(52, STARTED, "status", "covered", "blocked", "candidate", error=".local_checks"),
    *each(52, UNIT, "status", "in_progress", "planned", "deferred", error=".local_checks"),
    *each(52, UNIT, "unresolved", ["a"]),
    *each(52, UNIT, "result_fingerprints", ["f"]),
    *each(52, BLOCKED, "unresolved", []),
    *each(52, BLOCKED, "result_fingerprints", ["f"]),
    *each(52, CANDIDATE, "result_fingerprints", []),
    *missing(53, UNIT, UNIT["attempts"][0], "attempts.0."),
    *each(54, UNIT, "attempts.0.status", "deferred"),
    *each(54, UNIT, "attempts.0.unresolved", ["a"]),
    *each(54, UNIT, "attempts.0.reviewed_paths", ["b.py"]),
    *each(55, UNIT, "attempts.1.wave", 1),
    *each(55, UNIT, "wave", 3),
    *each(56, UNIT, "attempts.1.agent_id", "h1"),
    *each(56, UNIT, "agent_id", "h1"),
    *each(57, UNIT, "attempts.1.local_checks.0", check("h1")),
    *each(57, UNIT, "local_checks.0", check("h2")),
    *each(58, UNIT, "local_checks.0", check("v1", "old.txt")),
    *each(58, UNIT, "attempts.1.local_checks.0", check("v1", "old.txt")),
    *each(58, UNIT, "attempts.0.local_checks", [check("v1", "old.txt")] * 2),
]
FILE_CASES = [
    (5, LEAD, {"findings": []}, "$: must be an array"),
    (6, LEAD, [LEAD] * 1001, "$: has 1,001 items"),
    (6, UNIT, [UNIT] * 10_001, "$: has 10,001 items"),
    (20, LEAD, [{**LEAD, "fingerprint": "a"}, {**LEAD, "fingerprint": "B"}], "$[1].fingerprint: is out of order"),
    (37, LEAD, [{**LEAD, "fingerprint": "a"}, {**REJECTED, "fingerprint": "a"}], "$[1].fingerprint: repeats"),
    (37, LEAD, [{**CONFIRMED, "fingerprint": "b"}, {**LEAD, "fingerprint": "a"}], "$[1].fingerprint: is out of"),
    (43, UNIT, [UNIT, {**UNIT, "surface": "other"}], "$[1].coverage_id: repeats"),
    (43, UNIT, [named("a", "a"), named("a-b", "a-b")], "$[1].coverage_id: is out of order"),
    (44, UNIT, [named("a", "a"), {**named("b", "b"), "surface": "a"}], "$[1]: has the same labels"),
]
TEXT_CASES = [
    (4, b"[]" + b" " * (5 << 20), "5,242,882 bytes"),
    (4, b'["\xff"]', "is not UTF-8"),
    (4, b"\xef\xbb\xbf[]", "not valid JSON"),
    (4, b"[NaN]", "holds NaN"),
    (4, b"[1,]", "not valid JSON"),
    (4, b"[] // none", "not valid JSON"),
    (5, b"[" * 65 + b"]" * 65, "more than 64 deep"),
    (5, b"[" * 100_000, "more than 64 deep"),
    (6, b"[" + b"0," * 10_000 + b"0]", "10,001 items"),
    (6, b'[{"a":[' + b"0," * 1000 + b'0],"a":0}]', "1,001 items"),
    (6, b"[{" + b'"a":0,' * 1000 + b'"a":0}]', "1,001 members"),
    (6, json.dumps([[0] * 999] * 500).encode(), "500,001 values"),
]


def numbered(cases):
    cases = sorted(cases, key=lambda case: (case[0], case[-1]))
    return [pytest.param(*case[1:], id=f"rule-{case[0]}-{index}") for index, case in enumerate(cases)]


def text_errors(content):
    try:
        documents.parse(content)
    except documents.MalformedError as error:
        return (str(error),)
    return documents.limit_errors(content, documents.LEDGER_LIMITS)


@pytest.mark.parametrize(("base", "place", "value", "error"), numbered(CASES))
def test_an_item_that_breaks(base, place, value, error):
    assert errors_of(base, [base]) == ()
    errors = errors_of(base, [changed(base, place, value)])
    assert any(error in found for found in errors), errors


@pytest.mark.parametrize(("base", "document", "error"), numbered(FILE_CASES))
def test_a_file_that_breaks(base, document, error):
    assert errors_of(base, document)[0].startswith(error)


@pytest.mark.parametrize(("content", "error"), numbered(TEXT_CASES))
def test_a_text_that_breaks(content, error):
    assert error in text_errors(content)[0]


def test_no_rule_about_content_lacks_a_case():
    assert {case[0] for case in (*CASES, *FILE_CASES, *TEXT_CASES)} == set(range(4, 59))


@pytest.mark.parametrize(
    ("base", "place", "value"),
    [
        (LEAD, "evidence.0.line", 1e2),
        (LEAD, "trace", [STEP]),
        (LEAD, "fingerprint", "a.b_c:d/e@f+g-" * 500),
        (CONFIRMED, "conditions", []),
        (CONFIRMED, "execution.payloads", ["", "\ud800", "x" * (2**20 - 9)]),
        (CONFIRMED, "execution.instructions", ["Again."] * 1000),
        (CONFIRMED, "remediation.code_changes", GONE),
        (CONFIRMED, "severity.likelihood.score", "informational"),
        (UNIT, "surface", "😀" * 2048),
        (UNIT, "notes", {"any": None}),
        (UNIT, "attempts.0.local_checks.0.notes", 1),
        (UNIT, "excluded_blocks.0.notes", 1),
        (CANDIDATE, "unresolved", ["A question."]),
        (STARTED, "agent_id", "com10"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_is_just_inside_the_rules(base, place, value):
    assert errors_of(base, [changed(base, place, value)]) == ()


def test_texts_just_inside_the_limits():
    assert text_errors(b"[" * 64 + b"]" * 64) == ()
    assert text_errors(json.dumps([[0] * 999] * 499 + [[{}] * 998]).encode()) == ()
    assert text_errors(json.dumps(['\\"' + "[," * 2000]).encode()) == ()
    assert documents.parse(b'[{"a": 1, "a": 2}]') == [{"a": 2}]


def test_rule_2_errors_are_capped_and_quote_values_safely():
    errors = findings_errors([{**LEAD, "fingerprint": "\x1b[2J" + "x" * 9999}] * 500)
    assert len(errors) == 100
    assert errors[3].startswith("$[3].fingerprint: ") and '"\\u001b[2J' in errors[3] and len(errors[3]) < 300


def test_a_struct_is_held_to_the_same_rules_and_must_fit_in_a_file():
    unit, record = RUN.ledger[0], RUN.findings[0]
    assert unit_errors(unit) == record_errors(record) == ()
    assert unit_errors(replace(unit, wave=0))[0].startswith("$.wave: ")
    assert record_errors(replace(record, trace=()))[0] == "$.trace: must not be empty"
    assert "a file may have" in record_errors(replace(record, description="x" * (5 << 20)))[0]


def places(value, prefix=""):
    for key, inner in enumerate(value) if isinstance(value, list) else value.items():
        yield f"{prefix}{key}"
        if isinstance(inner, list | dict):
            yield from places(inner, f"{prefix}{key}.")


@settings(max_examples=200)
@given(
    st.sampled_from([(base, place) for base in (CONFIRMED, LEAD, UNIT) for place in places(base)]),
    st.sampled_from([False, -1.5, [None], [[]], {"": []}, [{"a": {}}]]),
)
def test_a_value_of_the_wrong_type_anywhere_is_an_error_and_never_a_crash(where, value):
    base, place = where
    assert errors_of(base, [changed(base, place, value)])
