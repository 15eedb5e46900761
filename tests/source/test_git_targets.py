import base64
import functools
import http.server
import os
import shutil
import socket
import threading

import anyio
import pytest

from tests.source.targets import commit, git, readable, write
from vulnhunt.errors import InputError
from vulnhunt.method.target.survey import Range
from vulnhunt.source import git as git_module
from vulnhunt.source.identity import folder_name, identify
from vulnhunt.source.snapshot import take_snapshot
from vulnhunt.source.urls import git_host, is_git_url, without_credentials

pytestmark = pytest.mark.anyio
TEN = "".join(f"line {number}\n" for number in range(1, 11))


@pytest.fixture(autouse=True)
def no_settings_of_this_machine(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("no_proxy", "*")
    for name in ("GIT_ASKPASS", "GIT_CONFIG_COUNT"):
        monkeypatch.delenv(name, raising=False)


async def test_a_diff_is_against_the_merge_base_and_holds_the_work_tree(tmp_path):
    target = tmp_path / "target"
    wide = TEN.encode("utf-16")
    base = commit(target, {"a b.py": TEN, "cut.py": TEN, "gone.py": TEN, "wide.py": wide, "same.py": TEN})
    commit(target, {"same.py": "only on main\n"})
    git(target, "switch", "--create", "work", base)
    (target / "gone.py").unlink()
    commit(target, {"a b.py": TEN.replace("line 4", "@@ -1 +9 @@"), "cut.py": TEN.replace("line 6\n", "")})
    write(target, {"new.py": "x\ny\n", "wide.py": TEN.replace("9", "nine").encode("utf-16"), "blob": b"\0\0\0\0"})
    write(target, {"same.py": TEN.replace("\n", "\r\n").encode()})

    diff = (await take_snapshot(str(target), tmp_path / "tree", diff="main")).diff
    committed = (Range("a b.py", 4, 4), Range("cut.py", 5, 6))
    assert diff.changed == (*committed, Range("new.py", 1, 2), Range("wide.py", 9, 9))
    assert (diff.base, diff.deleted, diff.skipped) == (base, ("gone.py",), ("blob",))
    manifest = await take_snapshot(str(target), tmp_path / "commit", diff="main..work")
    assert (manifest.diff.changed, manifest.source_ref.dirty) == (committed, False)
    assert "new.py" not in readable(manifest)


async def test_a_diff_of_a_subfolder_has_that_folders_paths(tmp_path):
    commit(tmp_path / "top", {"api/a.py": TEN, "web/b.py": TEN})
    commit(tmp_path / "top", {"api/a.py": TEN + "more\n", "web/b.py": ""})
    for name, diff in (("tree", "HEAD^"), ("commit", "HEAD^...HEAD")):
        found = (await take_snapshot(str(tmp_path / "top/api"), tmp_path / name, diff=diff)).diff
        assert (found.changed, found.deleted) == ((Range("a.py", 11, 11),), ())


async def test_a_snapshot_knows_its_folder_within_the_repository(tmp_path):
    commit(tmp_path / "top", {"services/my api/a.py": TEN, ".gitignore": "download\n"})
    write(tmp_path / "top/download", {"a.py": TEN})
    for number, (folder, ref, prefix) in enumerate(
        (
            ("services/my api", None, "services/my api/"),
            ("services", "HEAD", "services/"),
            ("", None, ""),
            ("download", None, ""),
        )
    ):
        manifest = await take_snapshot(str(tmp_path / "top" / folder), tmp_path / str(number), ref=ref)
        assert manifest.source_ref.prefix == prefix


async def test_a_huge_diff_is_given_whole(tmp_path):
    commit(tmp_path / "target", {"a.py": "".join(f"{number}\n" for number in range(10_000))})
    write(tmp_path / "target", {"a.py": "".join(f"{number}{'!' * (number % 2)}\n" for number in range(10_000))})
    diff = (await take_snapshot(str(tmp_path / "target"), tmp_path / "s", diff="HEAD")).diff
    assert [each.first for each in diff.changed] == list(range(2, 10_001, 2))


async def test_a_base_that_cannot_be_had_is_an_error(tmp_path):
    base = commit(tmp_path / "origin", {"a.py": "1"})
    git(tmp_path / "origin", "branch", "old")
    commit(tmp_path / "origin", {"a.py": "2"})
    git(tmp_path, "clone", "--depth=1", "--no-single-branch", f"file://{tmp_path}/origin", "shallow")
    write(tmp_path / "plain", {"a.py": ""})
    for target, diff, said in (
        ("shallow", "HEAD~1", "no commit.*shallow clone"),
        ("shallow", base, "no common ancestor.*shallow clone"),
        ("origin", "mian", "no commit, branch or tag 'mian'"),
        ("origin", "--output=x", "not the name"),
        ("origin", "..main", "BASE..HEAD"),
        ("plain", "main", "not in a git repository"),
    ):
        with pytest.raises(InputError, match=said):
            await take_snapshot(str(tmp_path / target), tmp_path / "s", diff=diff)
        assert not (tmp_path / "s").exists()


@pytest.fixture
def served(tmp_path):
    """A repository behind a password, on loopback."""
    origin = tmp_path / "origin"
    commit(origin, {"a.py": "1\n"})
    git(origin, "tag", "--annotate", "--message=One", "v1")
    git(origin, "switch", "--detach")
    git(origin, "update-ref", "refs/pull/7/head", commit(origin, {"pull.py": "7\n"}))
    git(origin, "switch", "main")
    commit(origin, {"b.py": "2\n"})
    git(origin, "update-server-info")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            given = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
            if self.path.startswith(("/app/", "/moved")):
                self.send_response(301)
                self.send_header("Location", "/.git/" + self.path.split("/", 2)[2])
            elif given in (b"ci:p@ss-7f3a", b"token-7f3a:"):
                self.path = self.path.replace("/app.git/", "/.git/")
                return super().do_GET()
            else:
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Basic realm="git"')
            return self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=origin)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}/.git"
        server.shutdown()


async def test_a_url_is_cloned_at_its_ref_and_its_password_is_kept_nowhere(served, tmp_path):
    url = f"http://ci:p%40ss-7f3a@{served}"
    latest = await take_snapshot(url, tmp_path / "s/latest")
    assert (readable(latest), latest.source_ref.remote) == (["a.py", "b.py"], f"http://{served}")
    assert readable(await take_snapshot(url, tmp_path / "s/tag", ref="v1")) == ["a.py"]
    pull = await take_snapshot(url, tmp_path / "s/pull", ref="refs/pull/7/head", diff="origin/main")
    assert pull.diff.changed == (Range("pull.py", 1, 1),)
    assert not any(b"7f3a" in path.read_bytes() for path in (tmp_path / "s").rglob("*") if path.is_file())
    for wrong in (f"http://ci:wrong-7f3a@{served}", f"http://wrong-7f3a@{served}", f"http://{served}"):
        with pytest.raises(InputError, match="Cannot fetch") as caught:
            await take_snapshot(wrong, tmp_path / "refused")
        assert "7f3a" not in str(caught.value)


def program(path, script):
    write(path.parent, {path.name: f"#!/bin/sh\n{script}\n"})
    path.chmod(0o755)
    return path


async def test_a_clone_works_with_a_git_that_refuses_bare_with_origin(served, tmp_path, monkeypatch):
    refusal = 'case "$*" in *--bare*--origin* | *--origin*--bare*) exit 128;; esac'  # as before git 2.38.2
    program(tmp_path / "bin/git", f'{refusal}\nexec {shutil.which("git")} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert readable(await take_snapshot(f"http://token-7f3a@{served}", tmp_path / "s")) == ["a.py", "b.py"]


async def test_a_redirect_is_not_followed_but_the_git_ending_is_tried(served, tmp_path):
    host = f"http://ci:p%40ss-7f3a@{served.removesuffix('/.git')}"
    pull = await take_snapshot(f"{host}/app/", tmp_path / "s", ref="refs/pull/7/head")
    assert readable(pull) == ["a.py", "pull.py"]
    for name in ("moved", "moved.git"):
        with pytest.raises(InputError, match="redirects are not followed"):
            await take_snapshot(f"{host}/{name}", tmp_path / "refused")


@pytest.mark.parametrize("way", ["helper", "helper set in the environment", "askpass"])
async def test_a_users_password_comes_from_a_helper_that_reads_the_environment(served, tmp_path, monkeypatch, way):
    monkeypatch.setenv("GH_TOKEN", "p@ss-7f3a")
    monkeypatch.setenv("MODEL_API_KEY", "spoils the password")
    monkeypatch.setenv("VULNHUNT_MODEL_KEY", "so does this")
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", str(tmp_path / "elsewhere"))
    helper = program(
        tmp_path / "helper", 'grep -qx username=ci && echo "password=$GH_TOKEN$MODEL_API_KEY$VULNHUNT_MODEL_KEY"'
    )
    if way == "helper":
        write(tmp_path, {"config": f"[credential]\nhelper = {helper}\n"})
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    elif way == "askpass":
        monkeypatch.setenv("GIT_ASKPASS", str(program(tmp_path / "askpass", 'echo "$GH_TOKEN"')))
    else:
        for name, value in (("COUNT", 1), ("KEY_0", "credential.helper"), ("VALUE_0", helper)):
            monkeypatch.setenv(f"GIT_CONFIG_{name}", str(value))
    pull = await take_snapshot(f"http://ci@{served}", tmp_path / "s", ref="refs/pull/7/head")
    assert (readable(pull), pull.source_ref.remote) == (["a.py", "pull.py"], f"http://{served}")
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize("storage", ["files", "reftable"])
async def test_a_linked_work_tree_has_its_own_head(tmp_path, storage):
    if storage == "reftable" and tuple(map(int, git(tmp_path, "version").split()[2].split(".")[:2])) < (2, 45):
        pytest.skip("reftable needs git 2.45")
    git(tmp_path, "init", *["--ref-format=reftable"] * (storage == "reftable"), "main")
    commit(tmp_path / "main", {"a.py": "1\n"})
    git(tmp_path / "main", "worktree", "add", "../linked")
    head = commit(tmp_path / "linked", {"b.py": "2\n"})
    for name, ref in (("tree", None), ("commit", "HEAD")):
        manifest = await take_snapshot(str(tmp_path / "linked"), tmp_path / name, ref=ref, diff="main")
        assert (manifest.source_ref.commit, manifest.source_ref.dirty) == (head, False)
        assert manifest.diff.changed == (Range("b.py", 1, 1),)


async def test_a_silent_host_meets_a_deadline_or_a_cancellation(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/app.git"
        with anyio.move_on_after(0.2) as scope:
            await take_snapshot(url, tmp_path / "s")
        assert scope.cancelled_caught
        monkeypatch.setattr(git_module, "DEADLINE_S", 0.2)
        with pytest.raises(InputError, match="did not finish"):
            await take_snapshot(url, tmp_path / "s")
    assert not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    "url",
    [
        "ext::sh -c true",
        "ssh://-oProxyCommand=true/app",
        "-oProxyCommand=true@host.invalid:app",
        "git@host.invalid:-app",
        "https://u:7f3a@host.invalid:port/app",
        "https://host.invalid\\@other.invalid/app",
        "https://u:7f3a@host.invalid",
        "ftp://u:7f3a@host.invalid/app",
        "file://host.invalid/app",
    ],
)
def test_a_url_that_could_be_misread_is_refused_unquoted(url):
    assert is_git_url(url)
    with pytest.raises(InputError) as caught:
        git_host(url)
    assert "7f3a" not in str(caught.value) + without_credentials(url)


def test_every_spelling_of_a_remote_is_one_identity(tmp_path):
    spellings = (
        "https://u:p@Host.invalid:443/team/app.git/",
        "git@host.invalid:team/app",
        "ssh://git@host.invalid/team/app",
    )
    assert {identify(url, None, None) for url in spellings} == {"host.invalid/team/app"}
    assert {git_host(url) for url in spellings} == {"host.invalid"}
    assert identify(".", spellings[1], " shop ") == "shop"
    (tmp_path / "link").symlink_to(write(tmp_path / "real", {}))
    assert identify(str(tmp_path / "link"), None, None) == identify(f"file://{tmp_path}/real", None, None)
    assert not any(map(is_git_url, ("./a.b:c", "/srv/a@b:c", "v1:old", "..")))
    with pytest.raises(InputError, match="--repo-id"):
        identify(".", None, "a\nb")
    names = {folder_name(identity, owner) for identity in ("a/App", "b/App") for owner in ("1000", "1001")}
    assert len(names) == 4
    assert all(name.startswith("app-") for name in names)
    assert folder_name("../..", "0").startswith("repository-")


async def test_a_checkout_takes_its_identity_from_its_remote(tmp_path):
    top = tmp_path / "top"
    commit(top, {"api/a.py": ""})
    git(top, "remote", "add", "origin", "https://token-7f3a@host.invalid/team/app.git")
    remotes = [(await take_snapshot(str(f), tmp_path / f"s-{f.name}")).source_ref.remote for f in (top, top / "api")]
    assert "7f3a" not in str(remotes)
    assert [identify(".", remote, None) for remote in remotes] == ["host.invalid/team/app", "host.invalid/team/app#api"]
