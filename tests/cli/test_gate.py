"""What `--fail-on` passes and stops, through the real command on real repositories."""

import json
import os

import pytest

from tests.source.targets import commit, git
from tests.support.repositories import APP, FIXED, STORE, Repository, vulnhunt

SAFE = APP | {"store.py": FIXED}
EDIT = {"tools/clock.py": "def later(hours):\n    return hours + 2\n"}
PHP = {"legacy/ping.php": "<?php system('ping ' . $_GET['host']);\n"}
LEGACY = '[exclude]\n"legacy/" = "Retired, and not deployed."\n'


@pytest.fixture
def repository(home, tmp_path):
    return Repository(tmp_path, SAFE)


def gated(repository, *flags):
    return repository.audit("--diff", repository.first, "--fail-on", "lead", *flags)


def unexamined(audited):
    return [path for each in audited.metadata.unexamined for path in each.paths]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["legacy/ping.php", "cmd/serve.go", "jobs/report.ipynb", "views/page.jsp", "db/procedures.sql"]
)
def test_code_with_no_rules_stops_the_gate_whatever_else_was_examined(repository, path):
    repository.commit(EDIT | {path: "anything\n"})
    audited = gated(repository)
    assert (audited.code, audited.metadata.run_status, unexamined(audited)) == (4, "complete", [path])
    assert audited.metadata.partial and not audited.metadata.coverage_clean
    assert path in audited.said and path in "".join(audited.report.split("\n")[:8]).replace("\\", "")


@pytest.mark.slow
@pytest.mark.parametrize("beside", [{}, EDIT])
def test_scripts_documents_and_tests_do_not_count(repository, beside):
    others = ["deploy.sh", "build.gradle.kts", "db/migrations/2.sql", "README.md", "tests/ping.php", "Makefile"]
    repository.commit(beside | dict.fromkeys(others, "anything\n"))
    audited = gated(repository)
    assert (audited.code, unexamined(audited)) == (0, [])


def add_submodule(repository, path, digit):
    git(repository.root, "update-index", "--add", "--cacheinfo", f"160000,{digit * 40},{path}")
    (repository.root / path).mkdir(parents=True, exist_ok=True)
    git(repository.root, "commit", "--quiet", "-m", "submodule")
    return git(repository.root, "rev-parse", "HEAD").strip()


@pytest.mark.slow
@pytest.mark.parametrize("path", ["plugins", "third_party/parser"])
def test_a_submodule_is_named_and_its_bump_does_not_pass(repository, path):
    repository.first = add_submodule(repository, path, "1")
    whole = repository.audit("--fail-on", "lead")
    assert (whole.code, whole.metadata.run_status, unexamined(whole)) == (4, "complete", [f"{path}/"])
    (repository.root / "tools/clock.py").write_text(EDIT["tools/clock.py"])
    assert gated(repository).code == 0, "a change answers for itself alone"
    add_submodule(repository, path, "2")
    assert gated(repository).code == gated(repository, "--ref", "HEAD").code == 4
    assert gated(repository, "--exclude", path).code == 0


@pytest.mark.slow
def test_a_link_counts_unless_its_name_shows_that_it_is_no_code(repository):
    for name in ("handlers.py", "plugins", "lib.v2", "LICENSE", "CHANGES.md", ".editorconfig", "settings.yaml"):
        os.symlink(f"../elsewhere/{name}", repository.root / name)
    audited = repository.audit("--fail-on", "lead")
    assert (audited.code, unexamined(audited)) == (4, ["handlers.py", "lib.v2", "plugins"])
    assert gated(repository).code == 4


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--ref", "HEAD")])
def test_a_link_with_a_harmless_name_counts_if_it_leads_to_code_that_is_not_audited(repository, flags):
    repository.first = repository.commit({"tests/hidden/run.py": "import os\n", "docs/audits.md": "Read.\n"})
    hiding = {"API": "../api", ".plugins": "tests/hidden", "docs/app": "/srv/app", "notes.md": ".plugins"}
    for name, end in (hiding | {"docs/tools": "../tools", ".manual": "docs", "README.md": "docs/audits.md"}).items():
        os.symlink(end, repository.root / name)
    repository.commit({})
    audited = gated(repository, *flags)
    assert (audited.code, sorted(unexamined(audited))) == (4, sorted(hiding))


@pytest.mark.slow
def test_a_nested_repository_that_is_not_committed_is_part_of_the_change(repository):
    git(repository.root, "init", "--quiet", "plugins")
    (repository.root / "plugins/run.py").write_text("import os\n")
    audited = gated(repository)
    assert (audited.code, unexamined(audited)) == (4, ["plugins/"])


@pytest.mark.slow
def test_an_exclusion_lets_it_pass_and_is_listed(repository):
    repository.commit(EDIT | PHP)
    audited = gated(repository, "--exclude", "*.php", "--exclude", "misspelt/")
    assert audited.code == 0 and audited.unit("legacy/ping.php").status == "out_of_scope"
    assert [(each.pattern, each.named) for each in audited.metadata.excluded] == [
        ("*.php", ("legacy/ping.php",)),
        ("misspelt/", ()),
    ]
    assert "ping.php" in audited.report.partition("Waived")[2][:300]


@pytest.mark.slow
def test_excluding_a_defect_does_not_make_it_fixed(home, tmp_path):
    repository = Repository(tmp_path)
    assert repository.audit("--fail-on", "lead").code == 1
    audited = repository.audit("--fail-on", "lead", "--exclude", "s*.py")
    assert (audited.code, audited.fates) == (0, ["not_looked_at_again"])


@pytest.mark.slow
@pytest.mark.parametrize("spelling", ["absolute", "in the target", "through a link", "of a URL"])
def test_a_change_cannot_excuse_itself(repository, tmp_path, spelling):
    os.symlink(repository.root, tmp_path / "alias")
    name = {"absolute": repository.root / "audit.toml", "through a link": tmp_path / "alias/audit.toml"}
    flags = ("--project", name.get(spelling, "audit.toml"))
    target = f"file://{repository.root}" if spelling == "of a URL" else repository.root

    def code(base):
        return vulnhunt("audit", target, "--no-sandbox", "--fail-on", "lead", "--diff", base, *flags).code

    with_file = repository.commit(EDIT | PHP | {"audit.toml": LEGACY})
    assert code(repository.first) == 4, "the file is new"
    repository.commit({"legacy/more.php": "<?php\n"})
    assert code(with_file) == 0
    repository.commit({"store.py": STORE, "audit.toml": LEGACY + '"*.py" = "Trust me."\n'})
    assert code(with_file) == 1


@pytest.mark.slow
def test_a_project_file_above_the_target_is_read_from_the_base_too(home, tmp_path):
    root = tmp_path / "all"
    base = commit(root, {f"api/{path}": text for path, text in SAFE.items()} | {"audit.toml": ""})
    (tmp_path / "outside.toml").write_text(LEGACY)
    (root / "audit.toml").unlink()
    os.symlink(tmp_path / "outside.toml", root / "audit.toml")
    commit(root, {f"api/{path}": text for path, text in (PHP | EDIT).items()})
    audit = ("audit", root / "api", "--no-sandbox", "--fail-on", "lead", "--diff", base, "--project")
    assert vulnhunt(*audit, root / "audit.toml").code == 4
    assert vulnhunt(*audit, tmp_path / "outside.toml").code == 0, "one outside the repository is the operator's own"


@pytest.mark.slow
def test_a_project_file_counts_only_when_it_is_named(repository, tmp_path, monkeypatch):
    repository.commit(PHP | {"vulnhunt.toml": LEGACY + '[facts]\nadmins = "They are trusted."\n'})
    assert repository.audit("--fail-on", "lead").code == 4
    (tmp_path / "list").write_text(f'{repository.root} --project "vulnhunt.toml"  # ours\n')
    assert vulnhunt("audit", "--targets-file", tmp_path / "list", "--no-sandbox", "--fail-on", "lead").code == 0
    (tmp_path / "config.toml").write_text('[targets."ours"]\nproject = "vulnhunt.toml"\n')
    monkeypatch.setenv("VULNHUNT_CONFIG", str(tmp_path / "config.toml"))
    audited = repository.audit("--fail-on", "lead", "--repo-id", "ours")
    assert (audited.code, audited.metadata.project) == (0, "vulnhunt.toml")
    assert audited.metadata.operator_facts == (("admins", "They are trusted."),)
    assert audited.metadata.excluded[0].reason == "Retired, and not deployed."


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("[exclud]\n", "'exclude'"),
        ('exclude = ["legacy/"]\n', "[exclude]"),
        ('[exclude]\nold.php = "gone"\n', "quotes"),
        ('[exclude]\n"legacy/" = ""\n', "exclude"),
        ('[exclude]\n"../up" = "why"\n', "../up"),
        ('[exclude]\n"!keep" = "why"\n', "!keep"),
        ("format_version = 2\n", "newer"),
        ("[exclude\n", "line 1"),
        (None, "audit.toml"),
    ],
)
def test_a_bad_project_file_starts_nothing(repository, home, content, named):
    if content is not None:
        (repository.root / "audit.toml").write_text(content)
    done = vulnhunt("audit", repository.root, "--no-sandbox", "--project", "audit.toml")
    assert done.code == 2 and named in done.err and "audit.toml" in done.err
    assert vulnhunt("status", "--json").json == []


@pytest.mark.slow
def test_an_alert_with_no_verdict_counts_where_the_run_answers_for_its_file(repository, tmp_path):
    def alert_on(path, **more):
        place = {"physicalLocation": {"artifactLocation": {"uri": path}, "region": {"startLine": 1}}}
        result = {"ruleId": "odd", "message": {"text": "Odd."}, "locations": [place], **more}
        run = {"tool": {"driver": {"name": "other"}}, "results": [result]}
        (tmp_path / "other.sarif").write_text(json.dumps({"version": "2.1.0", "runs": [run]}))
        return "--leads", tmp_path / "other.sarif"

    repository.first = repository.commit({"notes.txt": "old\n"})
    repository.commit(EDIT)
    assert gated(repository, *alert_on("tools/clock.py")).code == 1
    assert gated(repository, *alert_on("notes.txt")).code == gated(repository, *alert_on("store.py")).code == 0
    assert gated(repository, *alert_on("tools/clock.py", kind="pass")).code == 0
    assert gated(repository, *alert_on("elsewhere/clock.c")).code == 1
    assert repository.audit("--fail-on", "lead", *alert_on("notes.txt")).code == 1
    assert repository.audit("--fail-on", "lead", "--exclude", "*.txt", *alert_on("notes.txt")).code == 0


@pytest.mark.docker
def test_a_lead_that_cannot_be_run_stops_a_severity_unless_that_is_waived(home, tmp_path):
    repository = Repository(tmp_path, SAFE | {"server.py": "import not_installed\n" + SAFE["server.py"]})
    repository.commit({"store.py": STORE.replace("import sqlite3", "import sqlite3, not_installed")})
    flags = ("--diff", repository.first, "--fail-on", "high", "--profile", "quick")
    stopped = repository.audit(*flags, sandbox=True)
    assert (stopped.code, stopped.verdicts) == (4, ["needs_validation"]) and stopped.detail.fingerprint in stopped.said
    waived = repository.audit(*flags, "--confirmed-only", sandbox=True)
    assert waived.code == 0 and "store.py" in waived.report.partition("Waived")[2][:300]


@pytest.mark.parametrize("flags", [(), ("--fail-on", "lead")])
def test_confirmed_only_needs_a_severity(home, tmp_path, flags):
    done = vulnhunt("audit", tmp_path, "--confirmed-only", *flags)
    assert done.code == 2 and "--confirmed-only" in done.err
