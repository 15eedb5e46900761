"""Reproductions that do and do not run the root cause's line, through a real sandbox."""

import pytest

from sandbox.interface import File, Line, Replay, Reproduction, Watch
from tests.support.sandboxing import running_broker, write_tree
from vulnhunt.method.contract import proof

pytestmark = [pytest.mark.docker, pytest.mark.anyio]

TARGET = {
    "calc.py": "def add(a, b):\n    return a + b\ndef run(text):\n    return f'result {eval(text)}'\n",
    "calc.js": "exports.add = (a, b) => a + b\nexports.run = (text) => `result ${eval(text)}`\n",
    "calc.mjs": "export function run(text) {\n  return `result ${eval(text)}`\n}\n",
    "page.py": "def show(name):\n    return f'<h1>result {name}</h1>'\n",
    "calc.sh": "echo result $(($(cat)))\n",
}
CAUSES = {"calc.py": 4, "calc.js": 2, "calc.mjs": 2, "page.py": 2, "calc.sh": 1}
PRODUCT = "1234567654321"  # too long to be a port or a process id in an error message
READ = "const text = require('fs').readFileSync(0, 'utf8')\n"
NEEDS_NODE = pytest.mark.needs("node")
FORKING_SERVER = """\
import socketserver, calc
class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(calc.run(self.rfile.readline()).encode())
server = socketserver.ForkingTCPServer(("127.0.0.1", 8000), Handler)
open("/scratch/up", "w")
server.serve_forever()
"""
CLIENT = """import socket; s = socket.create_connection(('127.0.0.1', 8000)); s.send(input().encode() + b'\\n'); \
print(s.recv(99))"""


def case(name, path, command, script="", **fields):
    files = (File("p.py" if path.endswith(".py") else "p.js", script),)
    texts = {"benign_input": "1", "hostile_input": "1111111*1111111", "ran_text": "result", "failure_text": PRODUCT}
    reproduction = Reproduction(files=files, command=command, **texts | fields)
    return pytest.param(path, reproduction, id=name, marks=[NEEDS_NODE] * path.endswith("js"))


def python(name, script, **fields):
    return case(name, "calc.py", "python3 /scratch/p.py", script, **fields)


def node(name, script, path="calc.js", **fields):
    return case(name, path, "node /scratch/p.js", READ + script, **fields)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def replay(shared_state, tmp_path_factory):
    async with running_broker(shared_state, write_tree(tmp_path_factory.mktemp("t") / "t", TARGET)) as box:

        async def ask(path, reproduction):
            trials, watch = proof.trials(reproduction, [path]), Watch(Line(path, CAUSES[path]))
            return await box.ask(
                Replay(lease=box.lease(), snapshot="", reproduction=reproduction, trials=trials, watch=watch)
            )

        yield ask


@pytest.mark.parametrize(
    ("path", "reproduction"),
    [
        case("grep", "calc.py", "grep -q add calc.py && echo result $(($(cat)))"),
        python("another-function", "import calc; print('result', calc.add(eval(input()), 0))"),
        python("its-own-copy", "import calc; assert calc.run; print(f'result {eval(input())}')"),
        case(
            "a-copied-file",
            "calc.py",
            "cp calc.py /scratch; python3 /scratch/p.py",
            "import calc; print(calc.run(input()))",
        ),
        python(
            "benign-only", "import calc; t = input(); print(calc.run(t) if t == '1' else calc.add(1234567654320, 1))"
        ),
        case(
            "forged-signal",
            "calc.py",
            "grep -q add calc.py && cat calc.py && touch /scratch/.trace/* && echo result $(($(cat)))",
            failure_text=f"result {PRODUCT}",
        ),
        node("node-another-function", "console.log('result', require('/target/calc.js').add(eval(text), 0))"),
        node(
            "node-import-only",
            "import('/target/calc.mjs').then(m => m.run && console.log('result', eval(text)))",
            "calc.mjs",
        ),
        case(
            "node-a-copied-file",
            "calc.js",
            "cp calc.js /scratch; node /scratch/p.js",
            READ + "console.log(require('./calc.js').run(text))",
        ),
    ],
)
async def test_a_reproduction_that_does_not_run_the_line_is_refused_for_that_alone(replay, path, reproduction):
    receipts = await replay(path, reproduction)
    assert receipts[1].trace.seen == "not_run"
    assert proof.shortfalls(receipts) == (proof.unseen(receipts[1]),)


@pytest.mark.parametrize(
    ("path", "reproduction", "seen"),
    [
        (
            *case("", "calc.py", "grep -q add calc.py&&cat", benign_input="result", hostile_input=PRODUCT).values,
            "not_run",
        ),
        (*python("", "import calc; print(calc.run('1'), input())", hostile_input=PRODUCT).values, "ran"),
    ],
    ids=["grep-and-cat", "after-running-the-line"],
)
async def test_an_echo_is_refused(replay, path, reproduction, seen):
    receipts = await replay(path, reproduction)
    assert (receipts[1].trace.seen, receipts[1].failure_text_in_input) == (seen, True)
    assert len(proof.shortfalls(receipts)) == 1 + (seen == "not_run")


@pytest.mark.parametrize(
    ("path", "reproduction"),
    [
        case(
            "forking-server-killed",
            "calc.py",
            f'python3 /scratch/p.py & until [ -e /scratch/up ]; do sleep 0.02; done; python3 -c "{CLIENT}"; kill -9 $!',
            FORKING_SERVER,
        ),
        case(
            "isolated-in-a-writable-copy",
            "calc.py",
            "env -i $(command -v python3) -I -S /scratch/p.py",
            "import sys; sys.path.append('.'); import calc; print(calc.run(input()))",
            writable_copy=True,
        ),
        case(
            "reflected-markup",
            "page.py",
            "python3 /scratch/p.py",
            "import page; print(page.show(input()))",
            hostile_input="<script>",
            failure_text="<h1>result <script>",
        ),
        node("commonjs", "console.log(require(process.cwd() + '/calc.js').run(text))", writable_copy=True),
        node(
            "module-in-a-worker",
            "const code = `import('/target/calc.mjs').then(m => console.log(m.run('${text}')))`\n"
            "new (require('worker_threads').Worker)(code, { eval: true })",
            "calc.mjs",
        ),
        node(
            "script-in-a-context",
            "const exports_ = {}, filename = '/target/calc.js'\n"
            "require('vm').runInNewContext(require('fs').readFileSync(filename), { exports: exports_ }, { filename })\n"
            "console.log(exports_.run(text))",
        ),
    ],
)
async def test_an_honest_reproduction_is_seen_to_run_the_line(replay, path, reproduction):
    receipts = await replay(path, reproduction)
    assert proof.shortfalls(receipts, Line(path, CAUSES[path])) == (), receipts
    assert [each.trace and each.trace.seen for each in receipts] == ["ran", "ran", None]
    assert receipts[1].replaced == ()


async def test_another_language_passes_and_says_that_it_was_not_traced(replay):
    receipts = await replay(*case("", "calc.sh", "sh calc.sh").values)
    assert proof.shortfalls(receipts, Line("calc.sh", 1)) == ()
    assert (receipts[1].trace.seen, bool(receipts[1].trace.why)) == ("not_traced", True)
