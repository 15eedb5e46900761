"""Which files of a replay get probes, and where. A process of its own parses them, since a parser can hang or crash."""

import io
import re
import sys
import tokenize
from pathlib import Path, PurePosixPath

import msgspec

from sandbox.interface import Line, Watch
from sandbox.tracing.syntax import Found, Spot, find

FILE_BYTES_MAX = 8 << 20
_GRAMMARS = {
    **dict.fromkeys((".py", ".pyw", ".wsgi"), "python"),
    **dict.fromkeys((".js", ".mjs", ".cjs", ".jsx"), "javascript"),
    **dict.fromkeys((".ts", ".mts", ".cts"), "typescript"),
    ".tsx": "tsx",
}
_INTERPRETER = re.compile(rb"#!.*\b(python|node)")
_CODING = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


class Probed(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    grammar: str
    text: str
    cause: tuple[Spot, ...] = ()  # one of these runs when the watched line does
    steps: tuple[Spot, ...] = ()  # one of these runs when a function on the way to it does


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    files: tuple[Probed, ...] = ()
    on_load: bool = False
    untraced: str = ""  # why there are no files


def plan(target: str, watch: Watch) -> Plan:
    own = _parse(target, watch.cause.file, (watch.cause, *watch.steps))
    if isinstance(own, str):
        return Plan(untraced=own)
    file, (cause, *_) = own
    if not cause.spots:
        return Plan(untraced="no statement was found at that line")
    if not cause.on_load:
        return Plan(files=(msgspec.structs.replace(file, cause=cause.spots),))
    files = []
    for path in dict.fromkeys(line.file for line in (watch.cause, *watch.steps)):
        if not isinstance(parsed := own if path == file.path else _parse(target, path, watch.steps), str):
            steps = tuple({spot: None for found in parsed[1] if not found.on_load for spot in found.spots})
            files.append(msgspec.structs.replace(parsed[0], cause=cause.spots * (parsed is own), steps=steps))
    return Plan(files=tuple(each for each in files if each.cause or each.steps), on_load=True)


def _parse(target: str, path: str, lines: tuple[Line, ...]) -> tuple[Probed, list[Found]] | str:
    """The file, and what was found for those of the lines that are in it; or why it cannot be traced."""
    with Path(target, path).open("rb") as file:
        content = file.read(FILE_BYTES_MAX + 1)
    grammar = _GRAMMARS.get(PurePosixPath(path).suffix.lower())
    if grammar is None and (program := _INTERPRETER.match(content)):
        grammar = "python" if program[1] == b"python" else "javascript"
    if grammar is None:
        return "only Python, JavaScript and TypeScript are traced"
    if len(content) > FILE_BYTES_MAX:
        return f"its file has over {FILE_BYTES_MAX >> 20} MiB"
    text = _python_text(content) if grammar == "python" else content.decode("utf-8-sig", "replace")
    found = find(text, grammar, (each.line for each in lines if each.file == path))
    return Probed(path=path, grammar=grammar, text=text), found


def _python_text(content: bytes) -> str:
    """The same program, to be written as UTF-8."""
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        text = content.decode(encoding)
    except (SyntaxError, UnicodeError, LookupError):
        return content.decode("utf-8-sig", "replace")
    return text if encoding.startswith("utf-8") else _CODING.sub(r"\1utf-8", text)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(plan(*msgspec.json.decode(sys.stdin.read(), type=tuple[str, Watch]))))
