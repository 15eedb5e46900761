import os
import shutil
import stat
import struct
import tempfile
from pathlib import Path

import anyio
import pytest

from tests.source.targets import commit, git, readable, skipped, write
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import is_path
from vulnhunt.source import tree
from vulnhunt.source.access import Reader
from vulnhunt.source.purposes import classify
from vulnhunt.source.snapshot import is_git_ignored, read_manifest, remove_snapshot, take_snapshot

pytestmark = pytest.mark.anyio
STRANGER = Reader(uid=54321, gids=(54321,))


async def test_every_file_is_read_or_skipped_with_a_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "TEXT_BYTES_MAX", 1000)
    monkeypatch.setattr(tree, "COPY_BYTES_MAX", 2000)
    outside = write(tmp_path / "outside", {"private.py": "x"})
    files = {"app.py": "x = 1\n", "data.db": b"SQLite format 3\0\0\0", "long.py": "x" * 1500, "vast.py": "x" * 2500}
    files |= {"a:b.py": "x", "line\nbreak/c.py": "x", os.fsdecode(b"caf\xe9.py"): "x", "zero.js": b"run() // \0\n"}
    files |= {
        "node_modules/m/i.js": "x",
        "env/pyvenv.cfg": "",
        "env/lib/x.py": "x",
        "state/db": "x",
        "d/" * 70 + "f": "",
    }
    target = write(tmp_path / "target", files)
    (target / "link.py").symlink_to(outside / "private.py")
    (target / "linked").symlink_to(outside)
    os.mkfifo(target / "pipe")

    manifest = await take_snapshot(str(target), tmp_path / "s", exclude=(target / "state",))

    assert readable(manifest) == ["app.py", "zero.js"]
    expected = {"data.db": "binary", "long.py": "larger", "vast.py": "not copied", "link.py": "link", "linked": "link"}
    expected |= {"pipe": "FIFO", "node_modules/": "packages", "env/": "virtual", "state/": "own", "d/" * 65: "deep"}
    expected |= {"a%3Ab.py": "name", "line%0Abreak/": "name", "caf%E9.py": "name"}
    assert skipped(manifest).keys() == expected.keys()
    assert all(word in skipped(manifest)[path] for path, word in expected.items())
    assert all(is_path(file.path.removesuffix("/")) for file in manifest.files)
    copied = {path.name for path in (tmp_path / "s/tree").rglob("*") if not path.is_dir()}
    assert copied == {"app.py", "zero.js", "data.db", "long.py"}
    assert read_manifest(tmp_path / "s") == manifest
    assert sorted(os.listdir(tmp_path / "s")) == ["manifest.json", "tree"]


async def test_the_copy_is_readable_by_all_whatever_the_umask(tmp_path):
    target = write(tmp_path / "target", {"bin/run": "#!/bin/sh\n", "a.py": ""})
    (target / "bin/run").chmod(0o4700)
    (target / "a.py").chmod(0o600)
    before = os.umask(0o077)
    try:
        await take_snapshot(str(target), tmp_path / "s")
    finally:
        os.umask(before)
    modes = {
        name: stat.S_IMODE((tmp_path / "s/tree" / name).stat().st_mode) for name in (".", "bin", "bin/run", "a.py")
    }
    assert modes == {".": 0o755, "bin": 0o755, "bin/run": 0o755, "a.py": 0o644}


async def test_a_work_tree_gives_tracked_files_and_untracked_ones_that_are_not_ignored(tmp_path):
    target = tmp_path / "target"
    write(target, {"kept.log": "x"})
    commit(target, {"app.py": "x", "src/a.py": "x", "node_modules/own.js": "x"})
    head = commit(target, {".gitignore": ".env\n*.log\nbuild/\n"})
    clean = await take_snapshot(str(target), tmp_path / "clean")
    assert (clean.source_ref.commit, clean.source_ref.dirty) == (head, False)

    write(target, {".env": "x", "build/a/b.py": "x", "new/.gitignore": "*.py\n!b.py", "new/a.py": "x", "new/b.py": "x"})
    write(target, {"src/.env": "x", "mine.txt": "x", ".git/info/exclude": "mine.txt"})
    manifest = await take_snapshot(str(target), tmp_path / "s")

    assert set(readable(manifest)) - set(readable(clean)) == {"new/.gitignore", "new/b.py"}
    assert {"kept.log", "node_modules/own.js"} <= set(readable(manifest))
    assert list(skipped(manifest)) == [".env", ".git/", "build/", "mine.txt", "new/a.py", "src/.env"]
    assert manifest.source_ref.dirty
    assert manifest.source_ref.snapshot != clean.source_ref.snapshot
    inner = await take_snapshot(str(target / "src"), tmp_path / "inner")
    assert (readable(inner), list(skipped(inner)), inner.source_ref.dirty) == (["a.py"], [".env"], False)
    assert readable(await take_snapshot(str(target / "build/a"), tmp_path / "disowned")) == ["b.py"]
    assert [await is_git_ignored(target, target / name) for name in ("build", "src/build/x", "out")] == [
        True,
        True,
        False,
    ]


async def test_linked_work_trees_submodules_and_sparse_checkouts_are_accounted_for(tmp_path):
    main = tmp_path / "main"
    head = commit(main, {"a.py": "x", "far/b.py": "x"})
    git(main, "update-index", "--add", "--cacheinfo", f"160000,{head},lib")
    git(main, "commit", "--message=Add")
    git(main, "worktree", "add", str(tmp_path / "linked"))
    git(tmp_path / "linked", "sparse-checkout", "set", "--sparse-index", "--skip-checks", "lib")
    commit(tmp_path / "linked/nested", {"c.py": "x"})
    manifest = await take_snapshot(str(tmp_path / "linked"), tmp_path / "s")
    assert readable(manifest) == ["a.py"]
    assert list(skipped(manifest)) == [".git", "far/b.py", "lib/", "nested/"]
    assert not manifest.source_ref.dirty
    assert list(skipped(await take_snapshot(str(main), tmp_path / "ref", ref="HEAD"))) == ["lib/"]


async def test_nothing_in_the_target_runs_or_hides_a_file(tmp_path):
    target, marker = tmp_path / "target", tmp_path / "ran"
    hiding = dict.fromkeys((".semgrepignore", ".ignore", ".bandit", "AGENTS.md"), "app.py\n")
    commit(target, {"app.py": "one\n", ".gitattributes": "* filter=x diff=x export-ignore\napp.py -diff\n", **hiding})
    commit(target, {"app.py": "one\ntwo  # nosec\n"})
    program = write(tmp_path, {"program": f"#!/bin/sh\ntouch {marker}\n"}) / "program"
    program.chmod(0o755)
    for key in (
        "core.fsmonitor",
        "filter.x.clean",
        "filter.x.smudge",
        "diff.x.textconv",
        "diff.external",
        "core.pager",
    ):
        git(target, "config", key, str(program))
    for hook in ("post-checkout", "post-index-change", "reference-transaction"):
        shutil.copy(program, target / ".git/hooks" / hook)

    for number, (name, diff) in enumerate(
        [(target, "HEAD~1"), (target, "HEAD~1..HEAD"), (f"file://{target}", "HEAD~1")]
    ):
        manifest = await take_snapshot(str(name), tmp_path / str(number), diff=diff)
        assert "app.py" in readable(manifest)
        assert [(each.path, each.first, each.last) for each in manifest.diff.changed] == [("app.py", 2, 2)]
    assert not marker.exists()
    git(target, "status")
    assert marker.exists()


async def test_a_folder_swapped_for_a_link_is_not_followed(tmp_path, monkeypatch):
    outside = write(tmp_path / "outside", {"a.py": "private", "b.py": "private"})
    target = write(tmp_path / "target", {"src/a.py": "ours", "src/b.py": "ours"})
    add = tree.Tree.add

    def add_then_swap(self, *arguments):
        add(self, *arguments)
        (target / "src").rename(tmp_path / "moved")
        (target / "src").symlink_to(outside)

    monkeypatch.setattr(tree.Tree, "add", add_then_swap)
    manifest = await take_snapshot(str(target), tmp_path / "s")
    assert readable(manifest) == ["src/a.py"]
    assert "unreadable" in skipped(manifest)["src/b.py"]


@pytest.fixture
def public():
    """A folder that any user can reach, as pytest's own are not."""
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(before)


async def test_a_reader_gets_only_what_they_could_read(public, tmp_path):
    head = commit(public / "app", dict.fromkeys(("open.py", "own.py", "group.py", "shut/a.py", "denied.py"), "x"))
    for name, mode in (("own.py", 0o600), ("group.py", 0o640), ("shut", 0o700)):
        (public / "app" / name).chmod(mode)
    acl = [(1, 6, 0), (2, 0, STRANGER.uid), (4, 4, 0), (16, 4, 0), (32, 4, 0)]
    packed = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in acl)
    os.setxattr(public / "app/denied.py", "system.posix_acl_access", packed)

    manifest = await take_snapshot(str(public / "app"), tmp_path / "s", reader=STRANGER)
    assert (readable(manifest), manifest.source_ref.commit) == (["open.py"], head)
    assert list(skipped(manifest)) == [".git/", "denied.py", "group.py", "own.py", "shut/"]
    colleague = Reader(uid=STRANGER.uid, gids=(os.getegid(),))
    assert readable(await take_snapshot(str(public / "app"), tmp_path / "g", reader=colleague)) == [
        "group.py",
        "open.py",
    ]
    public.chmod(0o700)
    with pytest.raises(InputError, match="that you can read"):
        await take_snapshot(str(public / "app"), tmp_path / "t", reader=STRANGER)


@pytest.mark.parametrize("pointer", ["gitfile", "alternates", "link", "url"])
async def test_a_reader_learns_nothing_of_a_private_repository_through_git(public, tmp_path, pointer):
    private, bait = public / "private", write(public / "bait", {})
    head = commit(private, {"secret.py": "x"})
    private.chmod(0o700)
    if pointer == "gitfile":
        write(bait, {".git": f"gitdir: {private}/.git"})
    else:
        git(bait, "init")
        write(bait, {".git/refs/heads/main": head, ".git/objects/info/alternates": f"{private}/.git/objects"})
    if pointer == "link":
        shutil.rmtree(bait / ".git/objects")
        (bait / ".git/objects").symlink_to(private / ".git/objects")
    target = f"file://{private}" if pointer == "url" else str(bait)

    assert readable(await take_snapshot(target, tmp_path / "own", ref="main")) == ["secret.py"]
    with pytest.raises(InputError):
        await take_snapshot(target, tmp_path / "s", ref="main", reader=STRANGER)
    assert not (tmp_path / "s").exists()


async def test_failure_and_cancellation_leave_nothing(tmp_path, monkeypatch):
    target = write(tmp_path / "target", {f"{number}.py": "x" for number in range(20)})
    for bad, said in (
        (tmp_path / "absent", "does not exist"),
        (target / "1.py", "not a folder"),
        ("", "does not exist"),
    ):
        with pytest.raises(InputError, match=said):
            await take_snapshot(str(bad), tmp_path / "s")
    with pytest.raises(InputError, match="not empty"):
        await take_snapshot(str(tmp_path), target)
    assert len(os.listdir(target)) == 20
    with anyio.CancelScope() as scope, monkeypatch.context() as patch:
        patch.setattr(tree.Tree, "add", lambda *_: anyio.from_thread.run_sync(scope.cancel))
        await take_snapshot(str(target), tmp_path / "s")
    assert scope.cancelled_caught
    monkeypatch.setattr(tree, "FILES_MAX", 10)
    with pytest.raises(InputError, match="over 10 files"):
        await take_snapshot(str(target), tmp_path / "s")
    assert not (tmp_path / "s").exists()


async def test_a_removed_or_foreign_snapshot_is_a_clear_error(tmp_path):
    await take_snapshot(str(write(tmp_path / "target", {"a.py": ""})), tmp_path / "s")
    write(tmp_path / "s", {"manifest.json": '{"format_version": 99, "manifest": 1}'})
    with pytest.raises(InputError, match="another version"):
        read_manifest(tmp_path / "s")
    remove_snapshot(tmp_path / "s")
    remove_snapshot(tmp_path / "s")
    with pytest.raises(InputError, match="gone"):
        read_manifest(tmp_path / "s")


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("shop/vendor/views.py", "", ("python", "code")),
        ("test_connection.py", "def test_connection(host): ...", ("python", "code")),
        ("test_views.py", "import pytest", ("python", "test")),
        ("contest/latest.go", "", ("go", "code")),
        ("api_test.go", "", ("go", "test")),
        ("bin/deploy", "#!/usr/bin/env python3\n", ("python", "code")),
        ("static/lib.min.js", "", ("javascript", "vendored")),
        ("bundle.js", "a;" * 9000, ("javascript", "vendored")),
        ("templates/a.html", "", ("html", "template")),
        ("Dockerfile.prod", "", ("dockerfile", "config")),
        (".env", "", ("ini", "config")),
        ("package-lock.json", "", ("json", "other")),
        ("file-lock.py", "", ("python", "code")),
        ("README.md", "", ("", "other")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_purposes(path, text, expected):
    assert classify(path, text) == expected
