"""The analyst's reproductions watch particular lines. On changed source, that would miss a defect that has moved."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

from msgspec.structs import replace

from sandbox.interface import File, Receipt, Reproduction
from vulnhunt.analyst.proof.bundle import START, STATE

_CASE, _OBSERVER = "case.json", "observe.py"
_BROKEN = re.compile(r'^\{"start_error"|^No answer: \w*[Tt]imeout|; the target is broken: ')
_FAILED = re.compile(r"^No answer: |answered 5\d\d$")


def unpinned(reproduction: Reproduction, functions: Iterable[str], renames: Mapping[str, str]) -> Reproduction | None:
    """The same inputs, with the effect counting wherever it happens. None if the analyst did not write it."""
    files = {file.path: file.content for file in reproduction.files}
    try:
        case = json.loads(files[_CASE])
        case["functions"] = [name.rpartition(".")[2] for name in functions]
        if START in files and "self.anywhere" in files[_OBSERVER]:
            files[START] = json.dumps(_started_by_new_name(json.loads(files[START]), renames))
            files.pop(STATE, None)  # the set-up commands may leave something else now
        elif "class Unpinned(" in files[_OBSERVER]:  # as the first release wrote them
            case["folder"], case["module"] = _renamed(case["folder"], case["module"], renames)
        else:
            return None
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return None
    return replace(reproduction, files=tuple(File(*each) for each in (files | {_CASE: json.dumps(case)}).items()))


def _started_by_new_name(start: dict[str, Any], renames: Mapping[str, str]) -> dict[str, Any]:
    key, folder = "command" if "command" in start else "app", start.get("folder", "")
    script = re.fullmatch(r"((?:python|node) )([\w./-]+)(.*)", start[key])
    if script and (renamed := renames.get(str(PurePosixPath(folder, script[2])))):
        path = PurePosixPath(renamed)
        folder = folder if "/" in script[2] and path.is_relative_to(folder) else str(path.parent)
        return start | {"folder": folder, key: f"{script[1]}{shlex.quote(str(path.relative_to(folder)))}{script[3]}"}
    if named := re.fullmatch(r"(python -m (?:vulnhunt_call )?|)([\w.]+)(:.*| .*|)", start[key]):
        folder, module = _renamed(folder, named[2], renames)
        return start | {"folder": folder, key: f"{named[1]}{module if key == 'app' else shlex.quote(module)}{named[3]}"}
    return start


def _renamed(folder: str, module: str, renames: Mapping[str, str]) -> tuple[str, str]:
    if not (renamed := renames.get(f"{PurePosixPath(folder, *module.split('.'))}.py")):
        return folder, module
    path = PurePosixPath(renamed).with_suffix("")
    if "." not in module or not path.is_relative_to(folder):
        folder = str(path.parents[min(module.count("."), len(path.parents) - 1)])
    return folder, ".".join(path.relative_to(folder).parts)


def mishap(benign: Receipt, hostile: Receipt, benign_then: Receipt) -> str:
    """What went wrong that no exit status shows, since the harness always ends with 0. Empty if nothing did."""
    now, attack, then = (each.output.partition("\n")[0][:400] for each in (benign, hostile, benign_then))
    if _BROKEN.search(now) or (_FAILED.search(now) and not _FAILED.search(then)):
        return f"The benign input no longer works: {now}"
    return f"The hostile trial broke: {attack}" if _BROKEN.search(attack) else ""
