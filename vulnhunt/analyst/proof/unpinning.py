"""The analyst's reproductions watch particular lines. On changed source, that would miss a defect that has moved."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

from msgspec.structs import replace

from sandbox.interface import File, Receipt, Reproduction

_CASE, _OBSERVER = "case.json", "observe.py"
_BROKEN = re.compile(r'^\{"start_error"|^No answer: \w*[Tt]imeout|; the target is broken: ')
_FAILED = re.compile(r"^No answer: |answered 5\d\d$")


def unpinned(reproduction: Reproduction, functions: Iterable[str], renames: Mapping[str, str]) -> Reproduction | None:
    """The same inputs, with the effect counting wherever it happens. None if the analyst did not write it."""
    files = {file.path: file.content for file in reproduction.files}
    try:
        case = json.loads(files[_CASE])
        case["functions"] = [name.rpartition(".")[2] for name in functions]
        program = PurePosixPath(case["folder"], *case["module"].split("."))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return None
    if "class Unpinned(" not in files.get(_OBSERVER, ""):
        return None
    if renamed := renames.get(f"{program}.py"):
        path, folder = PurePosixPath(renamed).with_suffix(""), PurePosixPath(case["folder"])
        if "." not in case["module"] or not path.is_relative_to(folder):
            folder = path.parents[min(case["module"].count("."), len(path.parents) - 1)]
        case |= {"folder": str(folder), "module": ".".join(path.relative_to(folder).parts)}
    return replace(reproduction, files=tuple(File(*each) for each in (files | {_CASE: json.dumps(case)}).items()))


def mishap(benign: Receipt, hostile: Receipt, benign_then: Receipt) -> str:
    """What went wrong that no exit status shows, since the harness always ends with 0. Empty if nothing did."""
    now, attack, then = (each.output.partition("\n")[0][:400] for each in (benign, hostile, benign_then))
    if _BROKEN.search(now) or (_FAILED.search(now) and not _FAILED.search(then)):
        return f"The benign input no longer works: {now}"
    return f"The hostile trial broke: {attack}" if _BROKEN.search(attack) else ""
