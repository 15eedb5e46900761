"""`findings`, `repos`, `decisions`, and triage of several results."""

import csv
import io

import pytest

from tests.support.daemons import SOURCE, target
from tests.support.repositories import vulnhunt

pytestmark = pytest.mark.slow

FORMULA = "=cmd|' calc'!A0;+1.py"
FLAGS = ("--no-sandbox", "--profile", "quick", "--json")


@pytest.fixture
def shop(tmp_path):
    (root := tmp_path / "shop" / "old").mkdir(parents=True)
    for path in root / "a.py", root / "b.py", root.parent / FORMULA:
        path.write_text(SOURCE)
    return root.parent


def audit(*arguments):
    return vulnhunt("audit", *arguments, *FLAGS).json[0]["run_id"]


def files(*flags):
    return sorted(each["file"] for each in vulnhunt("findings", "--json", *flags).json)


def test_findings_are_filtered_paged_and_safe_in_a_spreadsheet(shop):
    audit(shop)
    assert files("--repo", "shop", "--cwe", "CWE-89,22", "--since", "1d", "--text", "OLD/") == ["old/a.py", "old/b.py"]
    for flags in ("--severity", "high"), ("--until", "2d"), ("--state", "fixed"), ("--text", "_"), ("--cwe", "22"):
        assert files(*flags) == []
    first = vulnhunt("findings", "--limit", 2, "--json")
    assert sorted([each["file"] for each in first.json] + files("--after", first.err.split()[-1])) == files()
    cells = {row["file"] for row in csv.DictReader(io.StringIO(vulnhunt("findings", "--csv").out))}
    assert cells == {"old/a.py", "old/b.py", "'=cmd|' calc'!A0;'+1.py"}
    assert "first seen" in vulnhunt("findings", first.json[0]["id"]).out
    for flag, value in ("--since", "soon"), ("--severity", "huge"), ("--repo", "nowhere"):
        done = vulnhunt("findings", flag, value)
        assert done.code == 2 and (flag in done.err or value in done.err)


def test_several_are_triaged_at_once_listed_and_left_out_of_the_counts(shop):
    def triage(*arguments, state="accepted"):
        return vulnhunt("triage", *arguments, "--as", state, "--reason", 'It is "old".')

    run_id = audit(shop)
    assert [triage(*each).code for each in ((shop,), (shop, "L1"), (run_id, "L1", "L9"), (shop, "--cwe", 22))] == [
        2
    ] * 4
    assert triage(run_id, "--all", "--dry-run").code == 0 and vulnhunt("decisions", "--json").json == []

    assert len(triage(shop, "--path", "old/", "--cwe", 89, "--json").json) == 2
    (status,) = vulnhunt("status", "--json").json
    assert (files(), status["leads"], status["dismissed"]) == ([FORMULA], 1, 2)
    decisions = vulnhunt("decisions", "--json", "--state", "accepted").json
    assert [each["triage"]["reason"] for each in decisions] == ['It is "old".'] * 2
    assert triage(*(each["id"] for each in decisions), state="open").code == 0 and len(files()) == 3

    (shop / ".vulnhunt.toml").write_text(triage(run_id, "L1", "L2", "L3", "--toml").out)
    audit(shop, "--project", ".vulnhunt.toml")
    assert files() == [] and vulnhunt("status", "--json").json[0]["dismissed"] == 3
    assert [each["triage"]["source"] for each in vulnhunt("decisions", "--json").json] == [".vulnhunt.toml"] * 3
    (shop / ".vulnhunt.toml").unlink()
    audit(shop)
    assert len(files()) == 3


def test_a_listed_target_that_was_never_audited_is_shown_until_it_leaves_the_list(tmp_path):
    target(tmp_path / "app")
    for listed in "app\ngone\n", "app\n":
        (tmp_path / "list").write_text(listed)
        audit("--keep-going", "--targets-file", tmp_path / "list")
        app, *others = vulnhunt("repos", "--json").json
        assert app["last_whole"] and vulnhunt("repos", "--stale", 7, "--json").json == others
        assert [(each["last_whole"], "does not exist" in each["refused"]) for each in others] == [(None, True)] * (
            "gone" in listed
        )
        assert ("1 with no whole audit" in vulnhunt("findings").out) == ("gone" in listed)
    assert [row["runs"] for row in csv.DictReader(io.StringIO(vulnhunt("repos", "--csv").out))] == ["2"]
