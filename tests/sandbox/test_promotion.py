import hashlib
import io
import os
import socket
import tarfile
import zipfile

import pytest

from sandbox import promotion
from sandbox.interface import Promoted, SandboxError


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    for name in ("scratch", "artifacts", "outside"):
        (tmp_path / name).mkdir()
    (tmp_path / "outside" / "file").write_text("secret")
    monkeypatch.chdir(tmp_path / "scratch")
    return tmp_path / "scratch"


@pytest.fixture
def promote(scratch):
    roots = [os.open(scratch.with_name(name), promotion.FOLDER) for name in ("scratch", "artifacts")]
    yield lambda path, bytes_max=20_000: promotion.promote(*roots, path, bytes_max)
    for root in roots:
        os.close(root)


def stored(scratch):
    artifacts = scratch.with_name("artifacts")
    return {str(path.relative_to(artifacts)): path.read_text() for path in artifacts.rglob("*") if path.is_file()}


def test_a_regular_file_is_copied_once(scratch, promote):
    (scratch / "a").mkdir()
    (scratch / "a/b.txt").write_text("proof")
    assert promote("a/b.txt", 5) == Promoted("a/b.txt", hashlib.sha256(b"proof").hexdigest(), 5)
    (scratch / "a/b.txt").write_text("other")
    with pytest.raises(SandboxError, match="exists already"):
        promote("a/b.txt")
    assert stored(scratch) == {"a/b.txt": "proof"}


def make_socket():
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("file")


def make_zip():
    with zipfile.ZipFile("file", "w") as archive:
        archive.writestr("a", "b")


def make_tar(mode):
    with tarfile.open("file", mode) as archive:
        archive.addfile(tarfile.TarInfo("a"), io.BytesIO())


def make_large():
    with open("file", "wb") as file:
        file.truncate(20_001)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: os.symlink("../outside/file", "file"), "it is a link"),
        (lambda: os.link("../outside/file", "file"), "2 hard links"),
        (lambda: os.mkfifo("file"), "it is a FIFO"),
        (make_socket, "it is a socket"),
        (lambda: os.mkdir("file"), "it is a folder"),
        (make_large, "has 20001 bytes"),
        (make_zip, "archive"),
        (lambda: make_tar("w"), "archive"),
        (lambda: make_tar("w:gz"), "archive"),
        (lambda: None, "No such file"),
    ],
)
def test_anything_else_is_refused(scratch, promote, make, reason):
    make()
    with pytest.raises(SandboxError, match=reason):
        promote("file")
    assert stored(scratch) == {}


@pytest.mark.parametrize(
    "path", ["", "/etc/passwd", "../outside/file", "a//b", "./a", "a/", "a\0b", "a\nb", "a/" * 40 + "b"]
)
def test_a_path_that_is_not_plain_is_refused(promote, path):
    with pytest.raises(SandboxError, match=r"plain relative path|deep"):
        promote(path)


def test_a_pattern_is_only_a_name(scratch, promote):
    (scratch / "a.txt").write_text("x")
    with pytest.raises(SandboxError, match="No such file"):
        promote("*.txt")


def just_before(monkeypatch, call, when, act):
    real, pending = getattr(os, call), [act]

    def intercepted(first, *rest, **options):
        if pending and when(first):
            pending.pop()()
        return real(first, *rest, **options)

    monkeypatch.setattr(os, call, intercepted)


@pytest.mark.parametrize(
    "change",
    [lambda: os.truncate("file", 100), lambda: os.truncate("file", 2), lambda: os.link("file", "second")],
    ids=["grows", "shrinks", "gains a link"],
)
def test_a_file_that_changes_while_it_is_read_is_refused(scratch, promote, monkeypatch, change):
    (scratch / "file").write_text("12345")
    just_before(monkeypatch, "read", lambda _: True, change)
    with pytest.raises(SandboxError, match="changed while"):
        promote("file")
    assert stored(scratch) == {}


@pytest.mark.parametrize("swap", [lambda: os.symlink("../outside/file", "file"), lambda: os.mkfifo("file")])
def test_a_leaf_swapped_after_the_first_look_is_refused(scratch, promote, monkeypatch, swap):
    (scratch / "file").write_text("x")
    just_before(monkeypatch, "open", lambda name: name == "file", lambda: (os.unlink("file"), swap()))
    with pytest.raises(SandboxError):
        promote("file")
    assert stored(scratch) == {}


def test_a_folder_swapped_for_a_link_leads_nowhere(scratch, promote, monkeypatch):
    (scratch / "a").mkdir()
    (scratch / "a/file").write_text("proof")
    just_before(
        monkeypatch, "open", lambda name: name == "file", lambda: (os.rename("a", "b"), os.symlink("../outside", "a"))
    )
    promote("a/file")
    assert stored(scratch) == {"a/file": "proof"}
    with pytest.raises(SandboxError, match="on the way is a link"):
        promote("a/file")


def test_a_swapped_root_is_not_reopened(scratch, promote):
    (scratch / "file").write_text("proof")
    scratch.rename(scratch.with_name("moved"))
    scratch.symlink_to("outside")
    promote("file")
    assert stored(scratch) == {"file": "proof"}


@pytest.mark.parametrize(("link", "to"), [("a", "../outside"), ("a/file", "../../outside/file")])
def test_a_link_in_the_destination_is_not_followed(scratch, promote, link, to):
    (scratch / "a").mkdir()
    (scratch / "a/file").write_text("proof")
    (planted := scratch.with_name("artifacts") / link).parent.mkdir(exist_ok=True)
    planted.symlink_to(to)
    with pytest.raises(SandboxError):
        promote("a/file")
    assert (scratch.with_name("outside") / "file").read_text() == "secret"


def test_a_write_replaces_a_link_and_not_what_it_points_to(scratch):
    (scratch / "file").symlink_to("../outside/file")
    promotion.write(root := os.open(scratch, promotion.FOLDER), "file", b"new")
    os.close(root)
    assert ((scratch / "file").read_text(), (scratch.with_name("outside") / "file").read_text()) == ("new", "secret")
