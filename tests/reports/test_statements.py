"""What must be said about a run is said in REPORT.md, on the page and on the terminal alike."""

from typing import get_args

import pytest
from msgspec.structs import replace

from tests.support import runs
from tests.support.shown import markdown_text, page_text, terminal_text
from vulnhunt.formats.run import Alert, Reason, Spending, Triage, Usage
from vulnhunt.formats.units import PriorStatus
from vulnhunt.method.target import classes
from vulnhunt.reports import wording
from vulnhunt.reports.html import render_html
from vulnhunt.reports.markdown import render_markdown


def in_markdown(run):
    return markdown_text(render_markdown(run)["REPORT.md"])


def on_page(run):
    return page_text(render_html(run))


def on_terminal(run):
    return " ".join(terminal_text(run).split())


everywhere = pytest.mark.parametrize("show", [in_markdown, on_page, on_terminal])
in_reports = pytest.mark.parametrize("show", [in_markdown, on_page])


def with_units(run, *units):
    return replace(run, ledger=units, findings=(), details=())


def left(reason, attack=classes.INJECTION, status="deferred", path="a.py"):
    return runs.make_unit(path, attack, status, reason=reason)


@everywhere
@pytest.mark.parametrize("reason", get_args(Reason))
def test_an_incomplete_run_says_why_and_what_to_do_before_any_result(show, reason):
    text = show(runs.make_unfinished_run(incomplete_reason=reason, incomplete_detail="the server answered 503"))
    opening = text[: text.index("2 confirmed findings")]
    assert "This audit is incomplete." in opening
    assert "The server answered 503." in opening
    assert all(words in opening for words in wording.ENDINGS[reason])
    assert "Complete" not in text


@everywhere
def test_a_run_with_no_model_says_so_first(show):
    text = show(runs.make_unfinished_run(model="builtin", verifier_model="builtin"))
    assert text.index("No model took part.") < text.index("This audit is incomplete.")
    assert "No model took part" not in show(runs.make_run(model="builtin"))
    assert "No model took part" not in show(runs.make_run(verifier_model="builtin"))


@everywhere
def test_limits_come_before_results(show):
    run = runs.make_run(confirmed=0, no_sandbox="no Docker engine answers", notices=("run-3 has no ledger",))
    text = show(run)
    opening = text[: text.index("1 lead (1 P1) and no confirmed finding")]
    for words in ("partial pass", "limited to notes", "Source only", "No Docker engine answers", "run-3 has no ledger"):
        assert words in opening
    assert "partial" not in show(runs.make_run(partial=False, partial_reasons=()))


@everywhere
def test_unchecked_candidates_come_before_the_findings(show):
    text = show(runs.make_unfinished_run())
    assert text.index("A shared note can be edited") < text.index("SQL injection in GET /users")


@everywhere
@pytest.mark.parametrize("ending", [{}, {"run_status": "in_progress", "incomplete_reason": None}])
def test_a_run_with_no_agent_is_not_worded_like_a_clean_result(show, ending):
    text = show(runs.make_refused_run(**ending))
    assert "No audit pass ran." in text
    assert "says nothing about the security" in text
    assert not any(word in text.lower() for word in ("finding", "lead", "complete", "looked at"))


@everywhere
@pytest.mark.parametrize("units", [(), (left("cancelled"),)])
def test_a_run_that_examined_nothing_is_not_worded_like_a_clean_result(show, units):
    text = show(with_units(runs.make_unfinished_run(unvalidated=(), incomplete_reason="cancelled"), *units))
    assert "says nothing about the security" in text
    assert not any(words in text for words in ("0 confirmed", "0 leads", "0 of 0", "Every planned", "in what was"))


@everywhere
def test_a_run_that_found_nothing_claims_no_more_than_it_examined(show):
    covered = runs.make_unit("b.py", classes.INJECTION, "covered")
    text = show(with_units(runs.make_run(), covered, left("cancelled")))
    assert "No finding or lead in the 1 of 2 units examined. That says nothing about the rest." in text
    assert "One run does not exhaust a target" in show(with_units(runs.make_run(), covered))


@everywhere
@pytest.mark.parametrize("code", [*get_args(Reason), "quick_profile_final_critic", "some_later_code"])
def test_a_bare_code_is_put_in_words(show, code):
    text = show(with_units(runs.make_run(), left(code)))
    assert wording.plain(code) in text
    assert "_" not in wording.plain(code)


@in_reports
def test_gaps_are_grouped_by_reason_and_class(show):
    attacks = [classes.INJECTION] * 30 + [classes.WILDCARD] * 12
    units = [left("wave_cap_reached", attack, path=f"m{number}.py") for number, attack in enumerate(attacks)]
    text = show(with_units(runs.make_run(), *units))
    assert text.count("The limit on waves") == 1
    assert "Injection (30), Wildcard (12)" in text


@in_reports
def test_reasons_that_differ_only_by_class_are_one_group(show):
    units = [left(f'No rules for "{each.partition("#")[2]}" in Go.', each) for each in classes.OF_CODE]
    text = show(with_units(runs.make_run(), *units))
    assert text.count("No rules for") == 1
    assert "Wildcard (1)" in text


@in_reports
def test_languages_share_a_reason_only_when_they_lack_the_same_classes(show):
    lacking = {"go": classes.INJECTION, "bash": classes.INJECTION, "python": classes.WILDCARD}
    units = [left(f'No rules for "{attack.partition("#")[2]}" in {name}.', attack) for name, attack in lacking.items()]
    text = show(with_units(runs.make_run(), *units))
    assert "these classes in bash, go." in text
    assert "these classes in python." in text


@everywhere
def test_many_leads_of_one_kind_do_not_bury_another(show):
    run = runs.make_run(confirmed=0, leads=30, rejected=0)
    titles = ["Credential in source"] * 29 + ["Command injection"]
    text = show(replace(run, findings=tuple(replace(a, title=b) for a, b in zip(run.findings, titles, strict=True))))
    assert text.index("Command injection") < text.index("Credential in source")


@everywhere
def test_an_injection_is_listed_before_a_lead_of_a_later_class(show):
    run = runs.make_run(confirmed=0, leads=2, rejected=0)
    for record in run.findings:
        other = next(each for each in run.findings if each is not record)
        text = show(runs.with_detail(run, other.fingerprint, cwe=209))
        assert text.index(record.title) < text.index(other.title)


@in_reports
def test_a_run_that_called_no_model_shows_no_table_of_zeros(show):
    text = show(runs.make_run(spending=(Spending(role="hunter", model="builtin", agents=2, failed=0, usage=Usage()),)))
    assert "No tokens were used." in text
    assert "$" not in text.partition("No tokens")[2]


@in_reports
@pytest.mark.parametrize("verdicts", [(1, 0, 0), (0, 1, 0), (0, 0, 1)])
def test_a_question_left_beside_a_verdict_is_not_lost(show, verdicts):
    run = runs.make_run(**dict(zip(("confirmed", "leads", "rejected"), verdicts, strict=True)))
    unit = next(unit for unit in run.ledger if unit.status == "candidate")
    assert "40 lines were not read." in show(
        replace(run, ledger=(replace(unit, unresolved=("40 lines were not read",)),))
    )


@everywhere
def test_nothing_is_said_twice(show):
    run = runs.make_unfinished_run(
        model="builtin",
        verifier_model="builtin",
        partial_reasons=("no model took part",),
        incomplete_reason="cancelled",
        incomplete_detail="The run was cancelled. 3 units were not examined.",
    )
    text = show(run)
    assert text.count("No model took part") == text.count("The run was cancelled") == 1
    assert "3 units were not examined" in text
    assert "partial pass" in text


@in_reports
def test_reasons_past_the_limit_are_still_counted(show):
    units = [left(f"Reason {number}.", status="blocked", path=f"m{number}.py") for number in range(100)]
    assert "81 other reasons" in show(with_units(runs.make_run(), *units))


@in_reports
def test_skipped_and_unread_files_are_named(show):
    text = show(runs.make_run())
    assert "6 of 8 files read in full, 1 in part, 1 not at all; 2 more files or folders skipped." in text
    assert all(name in text for name in ("backup.py", "logo.png", "git's own data"))


@everywhere
def test_a_suppressed_finding_stays_visible_and_goes_last(show):
    run = runs.make_run()
    critical = next(each for each in run.findings if each.title == "SQL injection in GET /users")
    triage = Triage(state="accepted", reason="internal only", author="ops", decided_at="2026-01-05T09:00:00Z")
    text = show(runs.with_detail(run, critical.fingerprint, triage=triage))
    assert "1 confirmed finding (1 high)" in text and "That leaves out 1 dismissed result." in text
    assert text.index("SQL injection in GET /notes") < text.index("SQL injection in GET /users")


@in_reports
@pytest.mark.parametrize("verdict", ["confirmed", "needs_validation"])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"until": "2026-06-01"}, "Suppressed as a false positive by ops on 2026-01-05, until 2026-06-01: Dead code."),
        ({"state": "accepted"}, "Suppressed as an accepted risk by ops on 2026-01-05, with no expiry: Dead code."),
        ({"reopened": "its code changed"}, "Reopened. Its code changed. It had been suppressed as a false positive"),
        ({"state": "open"}, "Marked open by ops"),
    ],
)
def test_triage_is_shown(show, verdict, changes, words):
    run = runs.make_run()
    record = next(each for each in run.findings if each.verdict == verdict)
    triage = Triage(state="false-positive", reason="dead code", author="ops", decided_at="2026-01-05T09:00:00Z")
    text = show(runs.with_detail(run, record.fingerprint, triage=replace(triage, **changes)))
    assert words in text
    assert ("1 dismissed result" in text) == words.startswith("Suppressed")


@in_reports
@pytest.mark.parametrize("verdict", ["confirmed", "needs_validation", "rejected"])
def test_the_operators_facts_stand_beside_what_rests_on_them(show, verdict):
    run = runs.make_run(operator_facts=(("edge", "The proxy strips X-User."), ("unused", "Backups are offline.")))
    record = next(each for each in run.findings if each.verdict == verdict)
    text = show(runs.with_detail(run, record.fingerprint, facts=("edge",)))
    assert "The proxy strips X-User." in text
    assert "Backups are offline." not in text


@in_reports
def test_earlier_runs_are_shown(show):
    assert set(wording.EARLIER) == set(get_args(PriorStatus))
    run = runs.make_run(leads=0, rejected=0, prior_run_paths=("/runs/run-1",))
    run = runs.with_detail(run, run.findings[0].fingerprint, prior_status="prior_confirmed_changed_source")
    text = show(replace(run, ledger=tuple(replace(unit, prior_status="prior_deferred") for unit in run.ledger)))
    assert all(words in text for words in ("/runs/run-1", "the source has changed", "Not reached by an earlier run"))
    assert "none used" in show(runs.make_run())


@in_reports
def test_each_alert_has_its_outcome(show):
    run = runs.make_run()
    lead = next(each for each in run.findings if each.verdict == "needs_validation")
    alert = Alert(tool="Bandit", rule="B608", file="a.py", line=3, message="SQL from a string")
    alerts = (
        replace(alert, fingerprint=lead.fingerprint, outcome="needs_validation"),
        replace(alert, outcome="its file is not in the target"),
        alert,
    )
    text = show(runs.with_metadata(run, alerts=alerts))
    assert all(words in text for words in ("A lead. See L1", "Its file is not in the target.", "No verdict"))


@in_reports
def test_spending_is_by_phase_and_marks_what_is_uncertain(show):
    def spent(role, **usage):
        return Spending(role=role, model="m", agents=2, failed=1, usage=Usage(input_tokens=1000, **usage))

    spending = (spent("reviewer", unpriced=True), spent("hunter", cost_microusd=1_500_000, estimated=True))
    text = show(runs.make_run(spending=spending))
    assert "Hunting m 2 1 1,000 0 0 $1.50 (estimated) Record verification m 2 1 1,000 0 0 unpriced" in text
    assert "Total 4 2 2,000 0 0 $1.50 (estimated; partly unpriced, so too low)" in text
    assert "20 agents of a budget of 40 (12 planned" in text


@in_reports
def test_only_the_final_critics_agreement_is_reported_as_one(show):
    assert "the final critic asked for no more work" in show(runs.make_run())
    text = show(runs.make_run(coverage_clean=False))
    assert "coverage is not called clean" in text
    assert "Every route in the outline has a unit" in text


@in_reports
def test_findings_that_go_on_in_a_second_file_are_mentioned(show):
    run = runs.make_run(confirmed=0, leads=0, rejected=1)
    assert "findings-2.json" not in show(run)
    large = replace(run.findings[0], description="x" * 3_000_000)
    run = replace(run, findings=(large, replace(large, fingerprint="vh-z")), details=run.details * 2)
    assert "findings.json goes on in findings-2.json" in show(run)


@pytest.mark.parametrize(("part", "whole", "text"), [(999, 1000, "99%"), (1, 1000, "<1%"), (0, 0, "0%")])
def test_a_share_is_never_rounded_to_all_or_nothing(part, whole, text):
    assert wording.percent(part, whole) == text
