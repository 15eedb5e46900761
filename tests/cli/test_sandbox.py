import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.registries import serving
from tests.support.sandboxing import containers, write_tree


def sandbox(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "vulnhunt", "sandbox", *map(str, arguments)], capture_output=True, text=True
    )


@pytest.mark.parametrize("on", [pytest.param(on, marks=getattr(pytest.mark, on)) for on in ("docker", "bubblewrap")])
@pytest.mark.slow
def test_check_prints_what_it_saw_of_each_control(on):
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(f"[sandbox]\nengine = '{on}'")
    done = sandbox("check")
    assert (done.returncode, f"enforced by {on}" in done.stdout) == (0, True), done.stderr
    assert "memory yes taking twice the limit ended as out_of_memory" in " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("address", "reason"), [("unix:///absent.sock", "no Docker engine"), ("tcp://127.0.0.1:1", "remote")]
)
@pytest.mark.slow
def test_check_exits_3_with_the_reason(monkeypatch, address, reason):
    monkeypatch.setenv("DOCKER_HOST", address)
    done = sandbox("check", "--json")
    assert (done.returncode, json.loads(done.stdout)["enforced"]) == (3, False)
    assert reason in done.stderr


@pytest.mark.docker
def test_run_takes_a_private_folder_and_leaves_its_sockets_behind(tmp_path, home, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path / "my, folder", {"note": "hello\n"}))
    os.chmod("note", 0o600)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("service")
        done = sandbox("run", "--target", ".", "--env", "A=b=c", "--", "sh", "-c", "ls; cat note; echo $A >&2; exit 9")
    assert (done.returncode, done.stdout, done.stderr) == (9, "note\nhello\n", "b=c\n")
    assert (containers(home / "sandbox"), os.listdir(home / "sandbox" / "owners")) == ([], [])


@pytest.mark.docker
def test_run_exits_124_at_the_wall_clock(tmp_path):
    done = sandbox("run", "--json", "--target", tmp_path, "--timeout", "0.2", "--", "sleep", "30")
    assert (done.returncode, json.loads(done.stdout)["ending"]) == (124, "timeout")


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("run", "--target", "absent", "--", "true"), "absent"),
        (("run", "--target", ".", "--env", "HOME", "--", "true"), "NAME=VALUE"),
        (("run", "--target", ".", "--timeout", "nan", "--", "true"), "--timeout"),
        (("build", "."), "--with NAME"),
    ],
)
def test_bad_input_exits_2_and_is_named(tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(write_tree(tmp_path, {"a.py": ""}))
    done = sandbox(*arguments)
    assert (done.returncode, named in done.stderr) == (2, True), done.stderr


@pytest.mark.docker
def test_what_was_built_is_used_unasked_and_shadowed_by_the_target(tmp_path):
    files = {"requirements.txt": "dep\nmine\nabsent", "mine.py": "VERSION = 'target'", ".gitignore": "local/"}
    target = write_tree(tmp_path / "target", files | {"local/requirements.txt": "ignored"})
    subprocess.run(["git", "init", "-q", target], check=True)
    with serving() as registries:
        for name in ("dep", "mine", "ignored"):
            registries.wheel(name, "1.0")
        Path(os.environ["VULNHUNT_CONFIG"]).write_text(f"[sandbox]\npackage_index = '{registries.index}'")
        built = json.loads(sandbox("build", target, "--json").stdout)
    assert (built["packages"], len(built["left_out"])) == ({"dep": "1.0", "mine": "1.0"}, 1)
    script = "import dep, mine, importlib.metadata as m; print(dep.VERSION, mine.VERSION, len([*m.distributions()]))"
    done = sandbox("run", "--target", target, "--", "python3", "-c", script)
    assert done.stdout == "1.0 target 2\n", done.stderr
