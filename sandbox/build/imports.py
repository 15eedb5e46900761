"""A build's last step: trying in the sandbox what the target imports. All of it blocks."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from sandbox.build.confined import Confined

# A package that exports no main module, such as one of styles or of commands, has nothing to try.
_NODE = """
import(process.argv[1]).then(() => null, (error) => error).then((error) => {
  const installed = require("fs").existsSync("/node_modules/" + process.argv[1]);
  const noMain = installed && error && /^ERR_(PACKAGE_PATH_NOT_EXPORTED|UNKNOWN_FILE_EXTENSION)/.test(error.code);
  const noIndex = installed && error && String(error.message).includes("'/node_modules/" + process.argv[1] + "/");
  const failed = error && !noMain && !(noIndex && error.code === "ERR_MODULE_NOT_FOUND");
  const why = failed ? String(error).split("\\n")[0].slice(0, 300) : null;
  console.log("\\n" + JSON.stringify(["npm:" + process.argv[1], "package.json", why]));
  process.exit(0);
});
"""
_EACH = """
script=$1; shift
for name; do
  timeout 30 node -e "$script" "$name" || printf '\\n["npm:%s", "package.json", "it crashed or hung"]\\n' "$name"
done
"""


class Tried(msgspec.Struct, frozen=True):
    name: str  # of a package, or of a file that cannot be parsed
    file: str  # one that needs it
    error: str | None


def of_python(confined: Confined, toolchain: str, target: Path) -> list[Tried]:
    # Not isolated as other scripts are, since the packages are the user site.
    done = confined.run(toolchain, target, "python3", "/scratch/try_imports.py", script="try_imports.py")
    unfinished = [] if done.exit_status == 0 else [Tried("the rest", "", f"the trial ended early ({done.ending})")]
    return [*_read(done.stdout), *unfinished]


def of_node(confined: Confined, toolchain: str, target: Path, names: Iterable[str]) -> list[Tried]:
    done = confined.run(toolchain, target, "sh", "-c", _EACH, "sh", _NODE, *names)
    unfinished = [] if done.exit_status == 0 else [Tried("the rest", "", f"the trial ended early ({done.ending})")]
    return [*_read(done.stdout), *unfinished]


def _read(output: bytes) -> Iterator[Tried]:
    for line in output.splitlines():
        with suppress(ValueError, RecursionError, msgspec.ValidationError):
            yield Tried(*msgspec.convert(json.loads(line), tuple[str, str, str | None]))
