"""Which runs the index believes, and what it tells webhooks."""

import pytest

from tests.support.histories import APP, DELETED, GUARDED, SINK, audit, confirmed
from tests.support.runs import make_run, with_metadata
from vulnhunt.method.index.events import FINDINGS_MAX, of_ending
from vulnhunt.method.index.repository import Followed, Repository

FOUND = audit(APP, finds=SINK)
FIXED = audit(GUARDED, FOUND)


def after(*runs):
    """Each run comes with the number of its folder. Gives the states, and what the last one caused."""
    repository = Repository(Followed(repo="r", repo_key="r", target="t", user="0"), ())
    for number, run in runs:
        repository = Repository(repository.followed, repository.tracked.values())
        repository.add(run, number, 0, {})
    events = [(each.type, len(each.findings)) for each in repository.events("run", "now")]
    return [each.finding.state for each in repository.tracked.values()], events


def test_a_whole_run_with_evidence_closes_a_finding():
    assert after((1, FOUND)) == (["open"], [("findings.new", 1)])
    assert after((1, FOUND), (2, FIXED)) == (["fixed"], [("findings.fixed", 1)])


@pytest.mark.parametrize(
    "later",
    [
        with_metadata(FIXED, run_status="incomplete"),
        with_metadata(FIXED, scope_paths=("store.py",)),
        with_metadata(FIXED, domain="web.md"),
        with_metadata(FIXED, diff="main"),
        with_metadata(FIXED, ref="feature"),
        with_metadata(FIXED, earlier=()),
        audit(DELETED),
        audit(GUARDED, FOUND, blocked=True),
        audit(GUARDED, FOUND, rules="B"),
    ],
)
def test_no_other_run_does(later):
    assert after((1, FOUND), (2, later)) == (["open"], [])


def test_a_run_that_ends_late_does_not_undo_a_newer_one():
    assert after((1, FOUND), (3, FIXED), (2, FOUND)) == (["fixed"], [])
    assert after((1, FOUND), (3, FOUND), (2, FIXED)) == (["open"], [])


def test_a_pull_requests_ref_opens_nothing():
    assert after((1, with_metadata(FOUND, ref="refs/pull/7/head"))) == ([], [])


def test_a_confirmation_is_news_once_and_outlasts_a_run_that_has_only_a_lead():
    proved = confirmed(FOUND)
    assert after((1, FOUND), (2, proved))[1] == [("findings.new", 1)]
    assert after((1, proved), (2, FOUND), (3, proved))[1] == []


def test_many_findings_make_several_events_and_a_runs_ceiling_two():
    run = make_run(confirmed=0, leads=FINDINGS_MAX + 1, rejected=1)
    assert after((1, run))[1] == [("findings.new", FINDINGS_MAX), ("findings.new", 1)]
    events = {each.id: each.type for each in of_ending("r", "run", "now", "cost_ceiling_reached", 2)}
    assert list(events.values()) == ["run.incomplete", "ceiling.reached"]
