"""The lines that name something changed which nobody calls: a template, a module's variable, a deleted file."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Diff, Range
from vulnhunt.source.interface import Source
from vulnhunt.source.purposes import classify

NAMES_MAX = 300
HITS_MAX = 5000  # for each search
_NAMES_AT_ONCE = 15
_TEMPLATES_DEEP = 3
_STATEMENT_LINES_MAX = 200
_ASSIGNED = re.compile(r"(?:(?:export|const|let|var)\s+)*([A-Za-z_]\w{1,59})\s*(?::[^=]{0,200})?[+|]?=(?!=)")
_NAMED_BY_FOLDER = ("__init__", "index", "mod")


async def mentions(source: Source, diff: Diff) -> tuple[Range, ...]:
    """By name alone, so this is an estimate, as `reaching` is."""
    found: set[Range] = set()
    names = {_module(path) for path in diff.deleted if classify(path, "")[1] == "code"}
    templates = {path for path in diff.deleted if classify(path, "")[1] == "template"}
    templates |= {each.path for each in diff.changed if source.files[each.path].purpose == "template"}
    changed = Lines(diff.changed)
    for path in dict.fromkeys(each.path for each in diff.changed if source.files[each.path].purpose == "code"):
        lines, whole = await source.lines(path), Range(path, 1, source.files[path].lines)
        outside = Lines(symbol.range for symbol in source.symbols(path)).lacks(changed.within([whole]))
        own = _variables(lines, outside)
        # A name such as `app` means something else in each file.
        names |= {name for name in own if name.isupper()}
        if own:
            found |= {
                Range(path, n, n) for n, line in enumerate(lines, 1) if own.intersection(re.findall(r"\w+", line))
            }
    found |= await _naming(source, names)
    done: set[str] = set()
    for _ in range(_TEMPLATES_DEEP):
        done |= templates
        found |= await _naming(source, (path.rpartition("/")[2] for path in templates))
        templates = {each.path for each in found if source.files[each.path].purpose == "template"} - done
    return tuple(sorted(found))


def _module(path: str) -> str:
    *folders, name = path.split("/")
    stem = name.partition(".")[0]
    return folders[-1] if folders and stem in _NAMED_BY_FOLDER else stem


def _variables(lines: Sequence[str], ranges: Iterable[Range]) -> set[str]:
    """What the top-level statements that hold these lines assign to."""
    names = set()
    for each in ranges:
        first = each.first
        while first > max(1, each.first - _STATEMENT_LINES_MAX) and lines[first - 1][:1] in tuple(" \t)]}"):
            first -= 1
        names |= {match[1] for line in lines[first - 1 : each.last] if (match := _ASSIGNED.match(line))}
    return names


async def _naming(source: Source, names: Iterable[str]) -> set[Range]:
    found = set()
    words = iter([re.escape(name[:60]) for name in sorted(set(filter(None, names)))[:NAMES_MAX]])
    while some := list(islice(words, _NAMES_AT_ONCE)):
        for hit in await source.search(rf"\b(?:{'|'.join(some)})\b", "", HITS_MAX):
            if source.files[hit.path].purpose in ("code", "template"):
                found.add(Range(hit.path, hit.line, hit.line))
    return found
