"""Who may do what, as the kernel tells it: every request comes from a process of an unprivileged user."""

import grp
import os
import pwd
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import orjson
import pytest

from bench.model_server import ModelServer
from tests.support.daemons import Gate, Installation, browsable, finish, model_table, target, until
from vulnhunt import Forbidden, InputError, Order
from vulnhunt.service.access import Rules
from vulnhunt.service.config import Access, Config
from vulnhunt.source.access import Reader

_TAKEN = {each.pw_uid for each in pwd.getpwall()} | {each.gr_gid for each in grp.getgrall()}
ONE, TWO, OPERATOR, STRANGER, TEAM = [number for number in range(52_000, 53_000) if number not in _TAKEN][:5]
GROUPS = {TWO: [TEAM]}
SARIF = {"version": "2.1.0", "runs": [{"tool": {"driver": {"name": "scanner"}}, "results": []}]}


def give(folder, uid, mode=0o700):
    for path in (Path(folder), *Path(folder).rglob("*")):
        os.chown(path, uid, uid)
    Path(folder).chmod(mode)
    return str(folder)


class Farm(Installation):
    def ask(self, uid, path, body=None):
        command = ["curl", "-q", "-sS", "-w", "\n%{http_code}", "--unix-socket", self.socket, f"http://localhost{path}"]
        command += [] if body is None else ["--data-binary", orjson.dumps(body)]
        who = {"user": uid, "group": uid, "extra_groups": GROUPS.get(uid, [])}
        output = subprocess.run(command, capture_output=True, check=True, cwd="/", env={"PATH": os.defpath}, **who)
        content, _, code = output.stdout.rpartition(b"\n")
        return int(code), content.decode()

    def order(self, uid, folder, **fields):
        return self.ask(uid, "/v1/audits", {"target": str(folder), "no_sandbox": True, "profile": "quick"} | fields)

    def accepted(self, uid, folder, **fields):
        code, content = self.order(uid, folder, **fields)
        assert code == 201, content
        return orjson.loads(content)["run_id"]

    def run_as(self, uid, *arguments):
        return finish(self.command_as(uid, *arguments))

    def command_as(self, uid, *arguments):
        script = Path(__file__).parents[1] / "support/as_user.py"
        command = [sys.executable, script, ",".join(map(str, (uid, *GROUPS.get(uid, ())))), *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=self.env | {"TMPDIR": "/tmp"}, cwd="/", **pipes)


@pytest.fixture(scope="module")
def farm():
    if os.geteuid() or not shutil.which("curl"):
        pytest.skip("clients of other users need root, and curl")
    gate = Gate("recon")
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ModelServer(gate) as server:
        (folder := Path(name)).chmod(0o755)
        config = f"""{model_table(server)}
            [access]
            users = [{ONE}, "@{TEAM}"]
            operators = [{OPERATOR}]
            roots = ["roots"]
            [targets.ours]
            shared_by = [{ONE}, "@{TEAM}"]
        """
        with Farm(folder, config).serving() as farm:
            farm.roots, farm.gate = folder / "roots", gate
            farm.public, farm.outside = target(farm.roots / "public"), target(folder / "outside")
            farm.private = give(target(farm.roots / "private"), ONE)
            yield farm


@pytest.mark.slow
def test_only_listed_users_and_groups_are_served(farm):
    assert stat.S_IMODE(farm.socket.stat().st_mode) == 0o666
    for path in "/v1/health", "/metrics", "/v1/audits":
        assert [farm.ask(uid, path)[0] for uid in (ONE, TWO, OPERATOR, STRANGER)] == [200, 200, 200, 403]
    assert farm.order(STRANGER, farm.public)[0] == 403


@pytest.mark.slow
def test_only_an_operator_may_drain_and_only_on_a_shared_database(farm):
    assert [farm.ask(uid, "/v1/hosts/any/drain", {})[0] for uid in (ONE, OPERATOR)] == [403, 400]


@pytest.mark.slow
def test_a_run_is_its_users_and_the_operators(farm):
    mine, other = (farm.accepted(ONE, farm.public, model="m", repo_id=name) for name in ("mine", "other"))
    until(lambda: farm.gate.waiting)
    absent = farm.ask(TWO, "/v1/audits/none")
    for path in "", "/events", "/files", "/files/run-metadata.json", "/cancel":
        code, content = farm.ask(TWO, f"/v1/audits/{mine}{path}", {} if path == "/cancel" else None)
        assert (code, content.replace(mine, "none")) == absent
    assert [mine in farm.ask(uid, "/v1/audits")[1] for uid in (ONE, TWO, OPERATOR)] == [True, False, True]
    assert farm.status(mine)["phase"] == "reconnaissance"
    for uid, run_id in (ONE, mine), (OPERATOR, other):
        assert farm.ask(uid, f"/v1/audits/{run_id}/cancel", {})[0] == 200
        assert farm.wait(run_id)["incomplete_reason"] == "cancelled"


@pytest.mark.slow
def test_findings_are_their_users_the_operators_and_those_who_share_the_repository(farm):
    def seen(uid, route):
        return {each["repo"]: each for each in orjson.loads(farm.ask(uid, f"/v1/{route}")[1])}

    run_id = farm.wait(farm.accepted(ONE, farm.private, repo_id="indexed"))["run_id"]
    farm.wait(farm.accepted(ONE, farm.public, repo_id="ours"))
    mine, ours = (seen(ONE, "findings")[name] for name in ("indexed", "ours"))
    terms = {"state": "open", "reason": "It is real."}
    assert farm.ask(ONE, "/v1/decisions", {"ids": [mine["id"]], **terms})[0] == 201
    for route in "findings", "repos", "decisions":
        assert ["indexed" in seen(uid, route) for uid in (ONE, TWO, OPERATOR)] == [True, False, True]
        assert farm.ask(TWO, f"/v1/{route}?repo={mine['repo_key']}")[0] == 404
    assert orjson.loads(farm.ask(TWO, "/v1/overview")[1])["repos"] == len(seen(TWO, "repos")) < len(seen(ONE, "repos"))
    assert [farm.ask(TWO, f"/v1/findings/{each['id']}")[0] for each in (mine, ours)] == [404, 200]
    for chosen in {"ids": [ours["id"], mine["id"]]}, {"run": run_id, "everything": True}:
        assert farm.ask(TWO, "/v1/decisions", chosen | terms)[0] == 404
    with browsable(farm.command_as(TWO, "ui")) as address, httpx.Client(base_url=address, trust_env=False) as web:
        pages = web.get("findings", timeout=90).text
        assert ours["id"] in pages and mine["id"] not in pages
        assert web.get(f"findings/{mine['id']}", timeout=90).status_code == 404
        assert web.post("decisions", data={"ids": mine["id"], **terms}, timeout=90).status_code == 404
    assert seen(ONE, "findings")["ours"]["triage"] is None


def test_the_daemon_reads_only_what_the_client_could(farm):
    (farm.roots / "link-in").symlink_to(farm.private)
    (farm.roots / "link-out").symlink_to(farm.outside)
    for uid in TWO, OPERATOR:
        for named in farm.private, farm.roots / "link-in", f"file://{farm.private}":
            code, content = farm.order(uid, named)
            assert code == 400 and "that you can read" in content
    for named in farm.outside, farm.roots / "link-out", farm.roots / "../outside", f"file://{farm.outside}", farm.home:
        code, content = farm.order(ONE, named)
        assert code == 403 and "target roots" in content
    assert farm.order(ONE, "http://127.0.0.1:1/team/app.git")[0] == 403
    assert farm.order(ONE, farm.public, toolchain="an-image", no_sandbox=False)[0] == 403

    mixed = Path(target(farm.roots / "mixed"))
    (mixed / "hidden.py").write_text("PRIVATE = 1\n")
    give(mixed / "hidden.py", ONE, 0o600)
    run_id = farm.accepted(TWO, mixed)
    assert [each.name for each in (farm.home / "snapshots" / run_id / "tree").iterdir()] == ["app.py"]


@pytest.mark.slow
def test_leads_and_prior_are_read_as_the_client(farm):
    earlier = farm.wait(farm.accepted(ONE, farm.private))["output_dir"]
    own = Path(shutil.copytree(earlier, farm.folder / "own/run"))
    (own.parent / "leads.sarif").write_bytes(orjson.dumps(SARIF))
    give(own.parent, ONE)
    for attached in {"prior": [str(own)]}, {"prior": [earlier]}, {"leads": [f"{own.parent}/leads.sarif"]}:
        code, content = farm.order(TWO, farm.public, **attached)
        assert code == 400 and "that you can read" in content

    # A folder of the client's own, whose files are links to what it may not read.
    (links := farm.folder / "links").mkdir()
    for each in own.glob("*.json"):
        (links / each.name).symlink_to(each)
    assert "that you can read" in farm.order(TWO, farm.public, prior=[str(links)])[1]

    run_id = farm.accepted(ONE, farm.public, prior=[str(own)], leads=[f"{own.parent}/leads.sarif"], repo_id="fresh")
    farm.wait(run_id)
    assert orjson.loads(farm.get(f"/v1/audits/{run_id}/files/run-metadata.json"))["prior_run_paths"] == [str(own)]


def test_an_identity_is_each_users_own_unless_the_operator_shares_it(farm):
    def folder(uid, name):
        return Path(farm.status(farm.accepted(uid, farm.public, repo_id=name, budget=0))["output_dir"]).parent

    assert folder(ONE, "same") != folder(TWO, "same")
    assert folder(ONE, "ours") == folder(TWO, "ours") != folder(OPERATOR, "ours")

    run_id = farm.accepted(ONE, farm.public, repo_id="triaged")
    farm.wait(run_id)
    (fingerprint,) = orjson.loads(farm.get(f"/v1/audits/{run_id}/files/finding-details.json"))
    decision = {"target": farm.public, "repo_id": "triaged", "fingerprint": fingerprint, "state": "open", "reason": "x"}
    assert farm.ask(TWO, "/v1/triage", decision)[0] == 404
    assert orjson.loads(farm.ask(ONE, "/v1/triage", decision)[1])["author"] == f"uid {ONE}"


@pytest.mark.slow
def test_a_client_that_cannot_read_the_state_folder_still_gets_its_results(farm):
    (work := farm.folder / "work").mkdir()
    give(work, TWO)
    done = farm.run_as(TWO, "audit", farm.public, "--no-sandbox", "--fail-on", "lead", "--json")
    assert done.returncode == 1 and "SQL injection" in done.stderr, done.stderr
    (status,) = orjson.loads(done.stdout)
    assert f"vulnhunt status {status['run_id']} --out DIR" in done.stderr
    assert farm.run_as(TWO, "status", status["run_id"], "--out", work / "copy").returncode == 0
    assert {each.stat().st_uid for each in work.rglob("*")} == {TWO} and (work / "copy/report.html").exists()
    refused = farm.run_as(ONE, "audit", farm.public, "--out", work / "other")
    assert refused.returncode == 2 and "may write" in refused.stderr


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://git.example/team/app.git", True),
        ("git@GIT.example:team/app", True),
        ("ssh://git@all.example:2222/any/app", True),
        ("https://all.example/any/app", False),
        ("https://git.example:8443/team/app", False),
        ("https://git.example/teammate/app", False),
        ("https://git.example/team/../other/app", False),
        ("https://git.example/team/%2e%2e/other/app", False),
        ("https://git.example/team/%252e%252e/other/app", False),
        ("https://git.example.other.example/team/app", False),
        ("https://git.example@other.example/team/app", False),
    ],
)
def test_git_hosts(url, allowed):
    """Only the rule is asked. Nothing is fetched."""
    rules = Rules(Config(access=Access(users=(ONE,), git_hosts=("git.example/team", "all.example:2222"))))
    try:
        rules.check([Order(target=url)], rules.caller(Reader(ONE, ())))
        assert allowed
    except Forbidden:
        assert not allowed


def test_with_no_configuration_only_the_daemons_own_user_is_served():
    rules = Rules(Config())
    assert rules.caller(Reader(os.geteuid(), ())).operator and not rules.serves_others
    with pytest.raises(Forbidden):
        rules.caller(Reader(ONE, (os.getegid(),)))


@pytest.mark.parametrize(
    ("access", "words"),
    [
        (Access(users=("rooot",)), "Did you mean 'root'"),
        (Access(operators=("@no-such-group",)), "no group"),
        (Access(git_hosts=("https://git.example",)), "HOST/OWNER"),
    ],
)
def test_a_mistyped_rule_is_an_error(access, words):
    with pytest.raises(InputError, match=words):
        Rules(Config(access=access))
