"""What the survey knows, as text: files, definitions, callers and entry points. None of it serves a line."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vulnhunt.agents.reader import folder_or_file
from vulnhunt.agents.texts import span
from vulnhunt.formats.terms import one_line, some, visible
from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.lines import is_under
from vulnhunt.method.target.survey import EntryPoint, Symbol, TargetFile
from vulnhunt.models.pricing import size
from vulnhunt.source.interface import Source

_CALLS_MAX = 12
_NAMED_MAX = 5


def capped(lines: Sequence[str], bytes_max: int, advice: str) -> str:
    """As many lines as fit, and a count of the rest."""
    for index, line in enumerate(lines):
        bytes_max -= size(line) + 1
        if bytes_max < 0:
            return "\n".join([*lines[:index], f"[{len(lines) - index} more. {advice}]"])
    return "\n".join(lines)


def fits(lines: Iterable[str], bytes_max: int) -> bool:
    return all((bytes_max := bytes_max - size(line) - 1) >= 0 for line in lines)


def list_files(source: Source, under: str, bytes_max: int) -> str:
    """Every file if that fits, else folders with their totals, as deep as fits. Vendored files are one line."""
    under = folder_or_file(source, under)
    files = [each for each in source.manifest.files if is_under(each.path, under)]
    vendored = [each.path for each in files if each.purpose == "vendored"]
    own = [each for each in files if each.purpose != "vendored"]
    summary = []
    # In a folder that is mostly vendored, they are what was asked for.
    if len(vendored) > 1 and own and not (under and len(vendored) >= len(own)):
        files, summary = own, [f"{len(vendored)} vendored or generated files, in {folders_of(vendored)}"]
    mapped = [f"{visible(path)}#" for path in vendored if f"{path}.map" in source.files]
    if mapped:
        summary.append(f"Bundles with source maps, whose original files `read_file` lists: {some(mapped, _NAMED_MAX)}")
    bytes_max -= sum(map(size, summary))
    if fits(map(_file, files), bytes_max):
        return "\n".join([*map(_file, files), *summary]) or "The target has no files."
    top = under.count("/") + bool(under)
    for depth in (3, 2, 1):
        lines = _folded(files, top + depth)
        if fits(lines, bytes_max):
            break
    return "\n".join([capped(lines, bytes_max, "List a folder, or use search."), *summary])


def folders_of(paths: Iterable[str]) -> str:
    """The few that hold most of these files."""
    held = Counter("/".join(path.split("/")[:-1][:3]) or "." for path in paths)
    return some([f"{visible(folder)}/" for folder, _ in held.most_common()], _NAMED_MAX)


def _file(file: TargetFile) -> str:
    if file.skipped:
        return f"{visible(file.path)} (left out: {one_line(file.skipped)})"
    purpose = "" if file.purpose in ("code", "other") else f", {file.purpose}"
    return f"{visible(file.path)} ({file.lines} lines{purpose})"


def _folded(files: Sequence[TargetFile], depth: int) -> list[str]:
    folders: dict[str, list[TargetFile]] = defaultdict(list)
    loose = []
    for file in files:
        parts = file.path.rstrip("/").split("/")
        if len(parts) > depth:
            folders["/".join(parts[:depth])].append(file)
        else:
            loose.append(_file(file))
    totals = [
        f"{visible(folder)}/ ({len(held)} files, {sum(each.lines for each in held)} lines)"
        for folder, held in folders.items()
    ]
    return totals + loose


def entry_points(source: Source, under: Sequence[str], bytes_max: int) -> str:
    found = [each for each in source.survey.entry_points if any(is_under(each.range.path, path) for path in under)]
    if fits(map(_entry_point, found), bytes_max):
        return "\n".join(map(_entry_point, found))
    by_file = grouped((each.range.path, each) for each in found)
    lines = [
        f"{visible(path)}: {len(held)} entry points, {sum(not each.guards for each in held)} with no guard seen"
        for path, held in by_file.items()
    ]
    return capped(lines, bytes_max, "Use outline on a folder.")


def _entry_point(entry: EntryPoint) -> str:
    what = " ".join(filter(None, [entry.framework, entry.kind, ",".join(entry.methods), entry.route]))
    guards = f"; guards: {', '.join(entry.guards)}" if entry.guards else ""
    return f"{span(entry.range)} {one_line(f'{entry.symbol}: {what}{guards}')}"


def outline(source: Source, path: str, name: str, bytes_max: int) -> str:
    path = folder_or_file(source, path)
    if name:
        return _uses(source, path, name, bytes_max)
    if path not in source.files:
        return entry_points(source, [path], bytes_max) or "The survey found no entry point here. Outline a file."
    lines = [f"{visible(path)} has {source.files[path].lines} lines."]
    lines += [f"Not fully parsed: {one_line(why)}" for file, why in source.survey.unparsed if file == path]
    if entries := entry_points(source, [path], bytes_max // 3):
        lines += ["Entry points:", entries]
    symbols = source.symbols(path)
    detailed = [*lines, "Definitions:", *(_definition(each, calls=True) for each in symbols)]
    if symbols and fits(detailed, bytes_max):
        return "\n".join(detailed)
    lines += ["Definitions:", *map(_definition, symbols)] if symbols else ["No definitions are known. Use read_file."]
    return capped(lines, bytes_max, "Ask for one by name.")


def _definition(symbol: Symbol, calls: bool = False) -> str:
    text = f"{symbol.range.first}-{symbol.range.last} {symbol.kind} {symbol.name}"
    if calls and symbol.calls and symbol.kind == "function":
        text += f" calls {', '.join(symbol.calls[:_CALLS_MAX])}{', ...' if len(symbol.calls) > _CALLS_MAX else ''}"
    return visible(text)


def _uses(source: Source, under: str, name: str, bytes_max: int) -> str:
    """Definitions under `under`, and callers anywhere: a caller in another folder is the one that matters."""
    leaf, suffix = name.rpartition(".")[2], f".{name}"
    symbols = source.survey.symbols
    defined = [
        f"{span(each.range)} {each.kind} {visible(each.name)}"
        for each in symbols
        if (each.name == name or each.name.endswith(suffix)) and is_under(each.range.path, under)
    ]
    callers = [f"{span(each.range)} {visible(each.name)}" for each in symbols if leaf in each.calls]
    return "\n".join(
        [
            "Defined at:",
            capped(defined, bytes_max // 3, "Give a path.") or "nowhere that the survey knows",
            "Called, by name alone, from (search also finds references, aliases and top-level calls):",
            capped(callers, bytes_max // 2, "Use search with a path.") or "no definition",
        ]
    )
