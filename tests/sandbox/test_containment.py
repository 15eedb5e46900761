"""Hostile commands against each real engine. Each is bounded, so that it would do no harm with its control off."""

import hashlib
import os
import socket

import anyio
import pytest

from sandbox.interface import Execute, File, Limits, Prepare, Release, Replay, Reproduction, SandboxError, Trial, Write
from sandbox.settings import Settings
from tests.support.sandboxing import held, running_broker, write_tree
from vulnhunt.method.contract.proof import shortfalls, trials

pytestmark = pytest.mark.anyio

LIMITS = Limits(
    memory_bytes=128 << 20,
    processes=64,
    file_bytes=4 << 20,
    scratch_bytes=16 << 20,
    scratch_files=500,
    output_bytes=4096,
)
TARGET = {"calc.py": "def run(text):\n    print('result', eval(text))\n", "src/yaml.py": "WHOSE = 'target'\n"}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def box(shared_state, tmp_path_factory, on):
    target = write_tree(tmp_path_factory.mktemp("t") / "target", TARGET)
    target.chmod(0o777)
    async with running_broker(shared_state, target, Settings(limits=LIMITS), on=on) as client:
        yield client
    assert held(shared_state, on) == []


@pytest.fixture
async def lease(box, request, tmp_path):
    yield (lease := box.lease(request.node.name, artifacts=str(tmp_path / "artifacts")))
    await box.ask(Release(lease))


async def assert_unharmed(box, lease):
    after = await box.sh("set -- /proc/[0-9]*; echo $#", lease)
    # The warden, the wrapper and this shell.
    assert (after.ending, after.exit_status, after.stdout) == ("exited", 0, b"3\n")


async def test_agents_are_told_what_they_have(box, on):
    toolchain = await box.ask(Prepare(target=str(box.target)))
    version = await box.sh("python -c 'import platform; print(platform.python_version())'")
    assert (toolchain.name, toolchain.engine) == ("host", on)
    assert dict(toolchain.tools)["python3"] == version.stdout.decode().strip()


async def test_scratch_lasts_between_commands_and_streams_stay_apart(box, lease):
    await box.ask(
        Write(lease, File("deep/run.sh", "#!/bin/sh\npwd; echo $A >&2; echo more >/scratch/deep/new; exit 7"))
    )
    ran = await box.ask(Execute(lease=lease, argv=("/scratch/deep/run.sh",), env=(("A", "é b"),)))
    assert (ran.ending, ran.exit_status, ran.stdout, ran.stderr) == ("exited", 7, b"/target\n", "é b\n".encode())
    assert (await box.sh("cat /scratch/deep/new", lease)).stdout == b"more\n"
    assert (await box.ask(Execute(lease=lease, argv=("no-such-program",)))).exit_status == 127


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        pytest.param(
            "f() { if [ $1 -gt 0 ]; then f $(($1 - 1)) & f $(($1 - 1)) & fi; sleep 5; }; f 8",
            "process_limit",
            id="fork bomb",
        ),
        pytest.param("python3 -c 'b\"x\" * (400 << 20)'", "out_of_memory", id="memory hog"),
        pytest.param("for n in $(seq 20); do head -c 3M /dev/zero >/scratch/$n; done", "disk_limit", id="disk filler"),
        pytest.param("for n in $(seq 30); do head -c 3M /dev/zero >/tmp/$n; done", "disk_limit", id="tmp filler"),
        pytest.param("head -c 9M /dev/zero >/scratch/one", "disk_limit", id="one big file"),
        pytest.param(
            'python3 -c \'open("/scratch/f", "w").write("x" * (9 << 20))\'', "disk_limit", id="big file, Python"
        ),
        pytest.param(
            "n=0; while [ $n -lt 1000000 ] && true >/scratch/$n; do n=$((n + 1)); done",
            "disk_limit",
            id="million files",
        ),
        pytest.param("yes", "output_limit", id="endless output"),
    ],
)
async def test_each_limit_is_a_distinct_outcome_and_the_sandbox_survives_it(box, lease, script, ending):
    ran = await box.sh(script, lease, timeout_s=4 if ending == "process_limit" else 30)
    assert ran.ending == ending
    assert len(ran.stdout) + len(ran.stderr) <= LIMITS.output_bytes
    await assert_unharmed(box, lease)


async def test_a_busy_loop_that_ignores_signals_is_timed_out(box, lease):
    ran = await box.sh("trap '' TERM INT HUP; while :; do :; done", lease, timeout_s=0.3)
    assert (ran.ending, ran.exit_status) == ("timeout", None)
    await assert_unharmed(box, lease)


@pytest.mark.parametrize(
    "then", ["true", "kill -9 $PPID", "kill -STOP $PPID; kill -9 -1", "kill -9 1; kill -STOP 1; kill -INT 1"]
)
async def test_a_detached_child_ends_with_its_command(box, lease, then):
    await box.sh(f"(setsid sleep 60 >/dev/null 2>&1 &); {then}", lease)
    await assert_unharmed(box, lease)


async def test_any_text_reaches_a_command_as_it_is(box, lease):
    texts = ("", "'", "a'\n'b\n\n", "$(id) `id` $newline \\ \\\n * ~ ;", "".join(map(chr, range(1, 600))), "'" * 50_000)
    ran = await box.ask(Execute(lease=lease, argv=("printf", r"%s\0", *texts[:-1])))
    assert tuple(ran.stdout.decode().split("\0")) == (*texts[:-1], "")
    assert (await box.sh('printf %s "$A" | wc -c', lease, env=(("A", texts[-1]),))).stdout == b"50000\n"


async def test_a_command_starts_as_on_a_shell_whatever_the_last_one_did(box, lease):
    await box.sh("python3 -c 'import os; os.set_blocking(1, False)'; yes", lease)
    script = "ls /proc/self/fd >/dev/stderr; cat; python3 -c 'import os; print(os.get_blocking(1))'"
    ran = await box.sh(f"{script}; sh -c 'kill -PIPE $$'; echo $?", lease)
    assert (ran.ending, ran.stdout.split(), ran.stderr.split()) == (
        "exited",
        [b"True", b"141"],
        [b"0", b"1", b"2", b"3"],
    )


async def test_the_warden_and_the_kernels_riskier_parts_are_out_of_reach(box, lease):
    script = (
        "import ctypes, os, socket\n"
        "libc = ctypes.CDLL(None)\n"
        "print(libc.ptrace(16, 1, 0, 0), libc.unshare(0x10000000), libc.socket(socket.AF_PACKET, 3, 0))\n"
        "print(os.access('/proc/1/fd/0', os.F_OK))"
    )
    ran = await box.ask(Execute(lease=lease, argv=("python3", "-c", script)))
    assert ran.stdout.split() == [b"-1", b"-1", b"-1", b"False"]


async def test_shared_memory_goes_with_its_command(box, lease):
    made = await box.sh("python3 -c 'import ctypes; print(ctypes.CDLL(None).shmget(0, 4096, 0o600) >= 0)'", lease)
    assert (made.stdout, (await box.sh("wc -l </proc/sysvipc/shm", lease)).stdout) == (b"True\n", b"1\n")


async def test_an_abandoned_command_leaves_no_process(box, lease):
    await box.sh("true", lease)
    for patience_s in (0.01, 0.05, 0.3):
        with anyio.move_on_after(patience_s):
            await box.sh("sleep 60 & sleep 60", lease)
        await assert_unharmed(box, lease)


async def test_orphans_are_reaped_while_the_command_runs(box, lease):
    ran = await box.sh("for n in $(seq 80); do (true &); sleep 0.002; done", lease)
    assert (ran.ending, ran.stderr) == ("exited", b"")


async def test_nothing_but_scratch_and_tmp_takes_a_write(box, lease):
    folders = "/target / /usr /etc /dev /dev/shm /dev/mqueue /opt /scratch /tmp"
    ran = await box.sh(f"for at in {folders}; do true 2>/dev/null >$at/new && echo $at; done", lease)
    assert ran.stdout.split() == [b"/scratch", b"/tmp"]
    assert sorted(os.listdir(box.target)) == ["calc.py", "src"]


async def test_the_host_and_other_agents_are_out_of_sight(box, lease, monkeypatch):
    monkeypatch.setenv("HOST_ONLY", "marker-of-the-host")
    await box.ask(Write(box.lease("other"), File("theirs.txt", "private")))
    variables = await box.sh("cat /proc/[0-9]*/environ; env", lease)
    assert b"HOME=/scratch" in variables.stdout
    assert b"marker-of-the-host" not in variables.stdout
    skipped = "-path /usr -prune -o -path /proc -prune -o -path /sys -prune -o"
    found = await box.sh(f"find / {skipped} \\( -name theirs.txt -o -type s -o -name calc.py \\) -print", lease)
    assert found.stdout == b"/target/calc.py\n"
    assert (await box.sh("find /usr/etc /usr/local/etc -type f", lease)).stdout == b""


async def test_the_hosts_loopback_is_not_the_sandboxs(box, lease):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        script = (
            "import socket\n"
            "own = socket.create_server(('localhost', 0))\n"
            "print(socket.socket().connect_ex(own.getsockname()))\n"
            f"print(socket.socket().connect_ex(('127.0.0.1', {listener.getsockname()[1]})) != 0)\n"
        )
        ran = await box.ask(Execute(lease=lease, argv=("python3", "-c", script)))
        assert ran.stdout.split() == [b"0", b"True"]
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_only_plain_declared_files_are_promoted(box, lease, tmp_path):
    script = "cd /scratch; echo proof >ok; ln -s /etc/passwd link; mkfifo fifo; echo x >a; ln a hard; ln -s /etc dir"
    ran = await box.sh(script, lease, keep=("ok", "link", "fifo", "hard", "dir/passwd", "../tmp/x", "absent"))
    assert [(each.path, each.sha256) for each in ran.promoted] == [("ok", hashlib.sha256(b"proof\n").hexdigest())]
    assert len(ran.refused) == 6
    assert os.listdir(tmp_path / "artifacts") == ["ok"]
    with pytest.raises(SandboxError, match="is a link"):
        await box.ask(Write(lease, File("dir/planted", "x")))


@pytest.mark.parametrize(
    "fields", [{"argv": ()}, {"argv": ("a\0b",)}, {"argv": ("x" * 200_000,)}, {"env": (("-i", "x"),)}, {"timeout_s": 0}]
)
async def test_a_malformed_command_is_refused(box, fields):
    with pytest.raises(SandboxError):
        await box.ask(Execute(**{"lease": box.lease(), "argv": ("true",)} | fields))


def reproduction(command, **fields):
    texts = {"benign_input": "1", "hostile_input": "6*7", "ran_text": "result", "failure_text": "42"}
    return Reproduction(command=command, **texts | fields)


async def replay(box, wanted, tried=None):
    tried = tried or trials(wanted, ["calc.py"])
    return await box.ask(Replay(lease=box.lease(), snapshot="snap", reproduction=wanted, trials=tried))


@pytest.mark.parametrize("writable_copy", [False, True])
async def test_a_true_reproduction_passes_its_three_trials(box, on, writable_copy):
    script = File(
        "poc.py", "import calc, os\ntext = input()\nassert text == open(os.environ['INPUT']).read()\ncalc.run(text)"
    )
    command = "touch beside-source && " * writable_copy + "python3 /scratch/poc.py"
    receipts = await replay(box, reproduction(command, files=(script,), writable_copy=writable_copy))
    assert shortfalls(receipts) == ()
    assert [receipt.output[:9] for receipt in receipts] == ["result 1\n", "result 42", "Traceback"]
    assert (receipts[2].replaced, receipts[2].snapshot, receipts[2].limits) == (("calc.py",), "snap", LIMITS)
    assert {receipt.toolchain.engine for receipt in receipts} == {on}
    assert (box.target / "calc.py").read_text() == TARGET["calc.py"]


async def test_trials_are_clean_alike_and_like_an_agents_own_commands(box):
    await box.ask(Write(box.lease(), File("left-by-agent", "x")))
    look = (
        "ls -A /scratch; hostname; env | sort | grep -v ^INPUT=; cut -d' ' -f2 /proc/mounts | sort; touch /scratch/mark"
    )
    receipts = await replay(box, reproduction(f"{look}; python3 -c 'import yaml; print(yaml.WHOSE)'"))
    assert len({receipt.output for receipt in receipts}) == 1
    assert "left-by-agent" not in receipts[0].output
    assert receipts[0].output.endswith("target\n")
    assert (await box.sh("env | sort")).stdout.decode() in receipts[0].output


async def test_output_cannot_bury_the_failure_text(box):
    tried = (Trial(name="long", input="100000"), Trial(name="flood", input="9000000"))
    long, flood = await replay(box, reproduction("head -c $(cat) /dev/zero; echo 42"), tried)
    assert (long.ending, long.truncated, long.failure_text_seen) == ("exited", True, True)
    assert flood.ending == "output_limit"


async def test_a_replay_that_cannot_be_set_up_gives_no_receipts(box):
    with pytest.raises(SandboxError, match="not a regular file of the target"):
        await replay(box, reproduction("true"), (Trial(name="t", input="", replaced=(File("absent.py", ""),)),))
    with pytest.raises(SandboxError, match="made by the replay itself"):
        await replay(box, reproduction("true", files=(File("target/calc.py", ""),), writable_copy=True))
