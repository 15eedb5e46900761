"""Probes in every kind of statement: each must fire when its line runs, and change nothing else."""

import os
import subprocess
import sys

import pytest
from ast_grep_py import SgRoot

from sandbox.interface import Line, SandboxError, Trial, Watch
from sandbox.tracing import probes, tracer
from sandbox.tracing.plan import FILE_BYTES_MAX, plan
from sandbox.trials import is_echo

# A line that ends in `yes` must be seen to run, and one that ends in `no` must not.
PYTHON = '''\
"""Module."""  # yes
from __future__ import annotations  # yes
import contextlib, enum, sys  # yes
ROUTES = {"/": lambda: 1}  # no
USED = {"/": lambda: 2}  # yes
class Colour(enum.Enum):  # yes
    RED = 1  # yes
class View:  # no
    def get(self):  # no
        return 1  # no
def keep(function): return function  # yes
@keep  # no
def never(a,  # no
          b):  # no
    return a  # no
def documented():  # yes
    """Only this."""
@keep  # yes
def main(é):  # yes
    """Kept."""
    def inner(): pass  # no
    # A check is missing here: yes
    global ROUTES  # yes
    if(é == 0):  # yes
        print("zero")  # no
    elif size := len("😀"):  # yes
        print(size,  # yes
              f"{(lambda: 3)()}",  # yes
        )  # yes
    elif é:  # no
        pass
    else:  # no
        pass
    for a, b in (1, 2), (3, 4):  # yes
        while a if b else None:  # yes
            break
    try:  # yes
        with contextlib.nullcontext(5) as c, contextlib.nullcontext():  # yes
            print(c, """
            text  # yes
            """)
    except KeyError:  # no
        raise
    finally:  # yes
        print(sorted([], key=lambda each: each))  # yes
    print(sys._getframe().f_lineno, sorted(locals()), main.__doc__, documented.__doc__, __doc__, list(Colour))
    return documented()
    print("late")  # no
main(USED["/"]())
print(sorted(globals()))
'''
NODE = """\
#!/usr/bin/env node
"use strict"
const routes = { a: () => 1 }  // no
const used = { a: (x) => (y) => ({ x, y }) }  // yes
const curried = () => () => 1  // no
class View {  // yes
  get() {  // no
    return 1  // no
  }
  post() {}  // yes
}
function never(a,  // no
               b) { return a }  // no
function main(é) {  // yes
  "use strict"
  // A check is missing here: yes
  const a = "😀"
  if (é === 0)  // yes
    console.log("zero")  // no
  else if (é)  // yes
    if (!a) console.log("no a")  // yes
    else  // yes
      console.log(a,  // yes
        `${é}`,  // yes
      )  // yes
  else {  // no
    console.log("else")
  }
  routes.b = [(req, res) => never()]  // no
  outer:
  for (let i = 0; i < 2; i++) {  // yes
    do  // yes
      continue outer  // yes
    while (true)
  }
  switch (é) {  // yes
    case 1:  // yes
    case 2: break  // yes
    default:  // no
      console.log("default")  // no
  }
  try {  // yes
    [].forEach(function () { never() })  // yes
  } catch (error) {  // no
    throw error
  } finally {  // yes
    console.log(this, new Error().stack.split("\\n")[1].match(/:(\\d+):/)[1])
  }
  return new View().post()
  console.log("late")  // no
}
console.log(main(1), used.a(1)(2), typeof curried(), Object.keys(globalThis).length)
"""


@pytest.fixture
def trial(tmp_path, monkeypatch):
    """Run our own sample on this machine, with folders that stand for /target and /scratch."""
    for module in (probes, tracer):
        monkeypatch.setattr(module, "SCRATCH", str(tmp_path))
    monkeypatch.setattr(probes, "TARGET", str(tmp_path / "t"))
    (tmp_path / "t").mkdir()

    def run(program, name, content, line, steps=()):
        path = tmp_path / "t" / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        watch = Watch(Line(name, line), tuple(Line(name, each) for each in steps)) if line else None
        tracing = tracer.Tracer(watch, watch and plan(str(path.parent), watch), Trial(name="t", input=""))
        signals = [tmp_path / each.path for each in tracer.SIGNALS]
        for signal in signals:
            signal.parent.mkdir(exist_ok=True)
            signal.touch()
        for file in tracing.files:
            path.write_bytes(file.content.encode())
        done = subprocess.run([*program, path], capture_output=True, env={"PATH": os.environ["PATH"]})
        trace = tracing.trace(b" ".join(b"%d" % each.stat().st_mtime for each in signals))
        return trace and trace.seen, done.stdout, tracing.without_probes(done.stderr)

    return run


def marked(text):
    words = ((number, line.rpartition(" ")[2]) for number, line in enumerate(text.split("\n"), 1))
    return {number: word == "yes" for number, word in words if word in ("yes", "no")}


def seen_by_line(trial, program, name, text):
    _, *plain = trial(program, name, text, None)
    assert plain[0] and not plain[1]
    results = {line: trial(program, name, text, line) for line in marked(text)}
    assert {line: output for line, (_, *output) in results.items() if output != plain} == {}
    return {line: {"ran": True, "ran_on_load": True, "not_run": False}[seen] for line, (seen, *_) in results.items()}


ISOLATED = (sys.executable, "-I", "-S")


@pytest.mark.slow
def test_each_kind_of_python_line(trial):
    assert seen_by_line(trial, ISOLATED, "a b.py", PYTHON) == marked(PYTHON)


@pytest.mark.needs("node")
def test_each_kind_of_javascript_line(trial):
    assert seen_by_line(trial, ["node"], "[é] b.mjs", NODE) == marked(NODE)


@pytest.mark.parametrize(("line", "starts"), [(2, "find("), (3, "find("), (4, "return"), (5, "a as T")])
def test_typescript_stays_typescript(tmp_path, line, starts):
    text = "class A {\n  @Get()\n  one(id: string): void { find(id)\n    return } }\nconst f = <T,>(a: T) => a as T"
    (tmp_path / "a.ts").write_text(text)
    watch = Watch(Line("a.ts", line))
    [file] = (planned := plan(str(tmp_path), watch)).files
    assert [file.text[spot.offset :].startswith(starts) for spot in file.cause] == [True]
    [probed] = tracer.Tracer(watch, planned, Trial(name="t", input="")).files
    assert SgRoot(probed.content, "typescript").root().find(kind="ERROR") is None


@pytest.mark.parametrize(
    "content",
    [
        b"# coding: latin-1\ndef f():\n    print(ascii('\xe9'))\nf()\n",
        b"\xef\xbb\xbf#\r\ndef f():\r\n    print(ascii('\xc3\xa9'))\r\nf()\r\n",
        b"#\rdef f():\r\tprint(ascii('\xc3\xa9'))\rf()",
        b"#!/usr/bin/env python3\ndef f(x):\n match x:\n  case 1: print(ascii('\xc3\xa9'))\nf(1)",
    ],
)
def test_encodings_line_endings_and_programs_with_no_suffix(trial, content):
    name = "tool" if content.startswith(b"#!") else "a.py"
    assert trial(ISOLATED, name, content, 3) == ("ran", b"'\\xe9'\n", b"")


@pytest.mark.parametrize(
    ("call", "steps", "seen"), [("", (), "ran_on_load"), ("", (1, 3), "only_loaded"), ("view()", (1, 3), "ran")]
)
def test_a_setting_needs_a_function_of_its_trace_to_run(trial, call, steps, seen):
    assert trial(ISOLATED, "a.py", f"DEBUG = True\ndef view():\n    return DEBUG\n{call}", 1, steps)[0] == seen


@pytest.mark.parametrize("above", ["import os  # a remark\n", "def f():\n    pass\n\n"])
def test_a_key_can_still_be_read_from_its_line(trial, above):
    text = f"{above}KEY = 'k'\nprint([line for line in open(__file__) if line.startswith('KEY')])"
    assert trial(ISOLATED, "a.py", text, above.count("\n") + 1) == ("ran_on_load", b"[\"KEY = 'k'\\n\"]\n", b"")


def test_a_traceback_quotes_the_line_as_it_was_written(trial):
    text = "def f():\n    return 1 + {}[0]\nf()"
    assert trial(ISOLATED, "a.py", text, 2) == ("ran", *trial(ISOLATED, "a.py", text, None)[1:])


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.html", "{{ a|safe }}"), ("a.py", "# nothing"), ("a.js", ";" * (FILE_BYTES_MAX + 1))],
    ids=["template", "no-code", "huge"],
)
def test_what_cannot_be_traced_says_so(trial, name, content):
    assert trial(["true"], name, content, 1)[0] == "not_traced"


@pytest.mark.anyio
@pytest.mark.parametrize("path", ["absent.py", "../outside.py"])
async def test_a_failure_to_prepare_is_no_reason_to_go_untraced(tmp_path, path):
    (tmp_path / "outside.py").write_text("pass")
    (tmp_path / "t").mkdir()
    with pytest.raises(SandboxError):
        await tracer.plan_apart(str(tmp_path / "t"), Watch(Line(path, 1)))


@pytest.mark.parametrize(
    ("text", "given", "echo"),
    [
        ("PWNED\n", "; echo PWNED", True),
        ("<b x>", "q=%3Cb+x%3E", True),
        ('<a href="x">', '{"q": "<a href=\\"x\\">"}', True),
        ("42", "; echo $((6*7))", False),
        ("Hello <script>", "<script>", False),
    ],
)
def test_what_counts_as_an_echo(text, given, echo):
    assert is_echo(text, given) == echo
