"""What a hunter's source depends on and does not hold: its routes, guards, settings and templates."""

import re
from collections.abc import Iterable, Iterator, Sequence

from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.method.target.lines import Lines, is_under, paths_of
from vulnhunt.method.target.survey import EntryPoint, Range, Use
from vulnhunt.source.interface import Source

_TEMPLATES_DEEP = 3
_NAMESAKES_MAX = 2
_SETTINGS_FILES_MAX = 4
_STATEMENT_LINES_MAX = 60
_QUOTED = re.compile(r"""['"`]([\w./-]{2,200})['"`]""")
_RENDERS = re.compile(r"render|include|extends|layout|\bview\(", re.IGNORECASE)
_SETTINGS_FILE = re.compile(r"(^|/)(settings|config)(/\w+)?\.py$")
# A framework reads these itself, so no code of the target names them.
_FRAMEWORK_SETTING = re.compile(
    r"\s*(MIDDLEWARE\w*|REST_FRAMEWORK|AUTHENTICATION_BACKENDS|TEMPLATES|DEBUG|ALLOWED_HOSTS"
    r"|(CORS|CSRF|WTF_CSRF|SESSION)_\w+)\s*[+:]?="
)


async def dependencies(source: Source, ranges: Sequence[Range]) -> list[Range]:
    """The most needed first. Each is a whole statement, function or template."""
    own, paths = Lines(ranges), set(paths_of(ranges))
    entries = [each for each in source.survey.entry_points if each.range.path in paths and own.touches(each.range)]
    statements = [each for each in source.survey.uses if each.range.path in paths and own.touches(each.range)]
    used = distinct(source.survey.uses[index] for each in statements for index in each.uses)
    guards = {guard.partition("(")[0].rpartition(".")[2] for entry in entries for guard in entry.guards}
    values, guarding = [], []
    for use in used:
        names = {each.name.rpartition(".")[2] for each in source.symbols(use.range.path) if each.range == use.range}
        if not names and use.range.lines <= _STATEMENT_LINES_MAX:
            values.append(use)
        elif not guards.isdisjoint(names):
            guarding.append(use)
    found = (
        *(lines for entry in entries for lines in entry.declared),
        *(each.range for each in (*guarding, *values, *_hooks(source, values))),
        *await _settings(source, entries),
        *await _templates(source, ranges),
    )
    return [each for each in distinct(found) if own.lacks([each])]


def _hooks(source: Source, values: Iterable[Use]) -> Iterator[Use]:
    """What the values are made from or altered by, such as the configuration of an application object."""
    for index in distinct(index for each in values for index in each.uses):
        use = source.survey.uses[index]
        if use.range.lines <= _STATEMENT_LINES_MAX and all(
            each.range != use.range for each in source.symbols(use.range.path)
        ):
            yield use


async def _settings(source: Source, entries: Sequence[EntryPoint]) -> list[Range]:
    """Those of the entry points' own project, since another's middleware would mislead."""
    served = distinct(each.range.path for each in entries if each.kind == "http" and each.range.path.endswith(".py"))
    found: list[Range] = []
    for each in (use.range for use in source.survey.uses if served and _SETTINGS_FILE.search(use.range.path)):
        if each.lines <= _STATEMENT_LINES_MAX and source.files[each.path].purpose == "code":
            lines = (await source.lines(each.path))[each.first - 1 : each.last]
            found += [each] if any(map(_FRAMEWORK_SETTING.match, lines)) else []
    # A project's folder holds the package that holds its settings.
    projects = grouped((_SETTINGS_FILE.sub("", path).rpartition("/")[0], path) for path in paths_of(found))
    files: set[str] = set()
    for path in served:
        own = [folder for folder in projects if is_under(path, folder)]
        files.update(projects[max(own, key=len)] if own else paths_of(found))
    nearest = sorted(files, key=lambda path: (path.count("/"), path))[:_SETTINGS_FILES_MAX]
    return [each for each in found if each.path in nearest]


async def _templates(source: Source, ranges: Sequence[Range]) -> list[Range]:
    """Those that the lines name, then those that these extend or include."""
    templates = [path for path, file in source.files.items() if file.purpose == "template" and file.lines]
    by_name = grouped((path.rpartition("/")[2].partition(".")[0], path) for path in templates)
    found: list[Range] = []
    for _ in range(_TEMPLATES_DEEP if templates else 0):
        named: list[str] = []
        for each in ranges:
            for line in (await source.lines(each.path))[each.first - 1 : each.last]:
                for name in _QUOTED.findall(line[:1000]):
                    leaf = name.rpartition("/")[2]
                    if "." in leaf or _RENDERS.search(line):
                        alike = [path for path in by_name.get(leaf.partition(".")[0], ()) if _is_named(path, name)]
                        named += alike if len(alike) <= _NAMESAKES_MAX else ()
        ranges = [whole for path in distinct(named) if (whole := Range(path, 1, source.files[path].lines)) not in found]
        found += ranges
    return found


def _is_named(path: str, name: str) -> bool:
    """Express and Rails leave out the ending."""
    return any(f"/{each}".endswith(f"/{name.lstrip('./')}") for each in (path, path.rpartition(".")[0]))
