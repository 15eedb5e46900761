"""The text of a probe. It sets a file's time of change to a secret number, which takes no descriptor and no space.

A probe never raises, has no value, leaves no name in the target's scope, and does its work once in each process. It
stays silent in a copy of its file that is neither at /target nor in the trial's writable copy.
"""

import json
import re

from sandbox.engine import SCRATCH, TARGET
from sandbox.tracing.syntax import Form

# Node runs these only after a compiler has put them somewhere else, so any place will do.
_COMPILED = (".ts", ".mts", ".cts", ".tsx", ".jsx")

_PYTHON_FORMS = {"statement": "{}; ", "after": "; {}", "expression": " None if {} else "}
_NODE_FORMS = {"statement": ";{};", "branch": " if({}){{}}else ", "expression": " {}?{}:"}


def probe(path: str, grammar: str, form: Form, signal: str, secret: int) -> str:
    """What to insert in the target's file `path`, so that the file `signal` gets `secret`."""
    if grammar == "python":
        return _PYTHON_FORMS[form].format(_python(path, signal, secret))
    typed = grammar != "javascript"
    return _NODE_FORMS[form].format(_node(path, signal, secret, typed), "(0 as never)" if typed else "0")


def _python(path: str, signal: str, secret: int) -> str:
    # Before Python 3.9 a program's own name can be relative, to a folder that it has since left.
    in_place = (
        f"o.path.realpath(f).replace('{SCRATCH}{TARGET}/','{TARGET}/',1)==p "
        "or p.endswith('/'+o.path.normpath(f)) and not o.access(f,0)"
    )
    return (
        f"('_{secret}' in __import__('sys').__dict__ or (lambda s,o,p,t:"
        f"(lambda f:{in_place})(s._getframe().f_code.co_filename) and o.access(t,2) "
        f"and s.__dict__.update(_{secret}=o.utime(t,({secret},{secret}))))"
        f"(__import__('sys'),__import__('os'),{f'{TARGET}/{path}'!a},{signal!a}),None)[1]"
    )


def _node(path: str, signal: str, secret: int, typed: bool) -> str:
    # An ES module's name is a URL, in which a character may be percent-encoded.
    name = re.sub(r"[^\w/\\.-]", ".{1,12}", path.replace("\\", "?").replace(".", r"\."), flags=re.ASCII)
    pattern = "" if path.endswith(_COMPILED) else f"([( ]|file://)({SCRATCH})?{TARGET}/{name}[:?]"
    anything, stamp = ":any" if typed else "", f"{json.dumps(signal)},{secret},{secret}"
    # An ES module has no `require`, and a script in a `vm` context no `process` either.
    return (
        f"((){anything}=>{{try{{const g{anything}=globalThis,e=g.Error;if(e._{secret})return;"
        f'if(!g.RegExp({json.dumps(pattern)}).test(g.String(e().stack).split("\\n")[1]))return;'
        'const p=g.process&&g.process.binding?g.process:g.constructor.constructor("return process")();'
        f'p.getBuiltinModule?p.getBuiltinModule("fs").utimesSync({stamp}):p.binding("fs").utimes({stamp},void 0,{{}});'
        f"e._{secret}=1}}catch(_){{}}}})()"
    )
