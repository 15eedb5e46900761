"""Looking things up in a surveyed target."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from vulnhunt.errors import suggestion
from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.method.target.fingerprints import MODULE
from vulnhunt.method.target.survey import EntryPoint, Manifest, Range, Survey, Symbol, Use


class Unresolved(Exception):
    """An agent named something that the target or the library does not have."""


class Target:
    def __init__(self, manifest: Manifest, survey: Survey) -> None:
        self.manifest = manifest
        self.survey = survey
        self.files = {file.path: file for file in manifest.files if file.skipped is None and file.lines}
        self._symbols = grouped((symbol.range.path, symbol) for symbol in survey.symbols)
        self._entries = {(entry.range.path, entry.symbol): entry for entry in survey.entry_points}
        self._entries_by_path = grouped((entry.range.path, entry) for entry in survey.entry_points)

    def symbols(self, path: str) -> Sequence[Symbol]:
        return self._symbols.get(path, ())

    def entry(self, path: str, symbol: str) -> EntryPoint | None:
        return self._entries.get((path, symbol))

    def entries(self, path: str) -> Sequence[EntryPoint]:
        return self._entries_by_path.get(path, ())

    def has(self, path: str, symbol: str = MODULE) -> bool:
        return path in self.files and (symbol == MODULE or any(each.name == symbol for each in self.symbols(path)))

    @cached_property
    def homes(self) -> Mapping[str, Sequence[str]]:
        """The files that define each symbol."""
        return grouped(distinct((each.name, each.range.path) for each in self.survey.symbols))

    @cached_property
    def _uses(self) -> Mapping[str, Sequence[int]]:
        return grouped((each.range.path, index) for index, each in enumerate(self.survey.uses))

    @cached_property
    def _users(self) -> Mapping[int, Sequence[int]]:
        return grouped((used, index) for index, each in enumerate(self.survey.uses) for used in each.uses)

    def used_by(self, trace: Iterable[tuple[str, int]]) -> list[Use]:
        """The code around these lines, all that it uses at any depth, and the other callers of the last.

        What is used only in a branch that the trace does not take cannot be its guard, and is left out.
        """
        uses, steps, lines = self.survey.uses, list[int](), dict[int, list[int]]()
        for path, line in trace:
            around = [index for index in self._uses.get(path, ()) if uses[index].range.holds(path, line)]
            if around:
                steps.append(min(around, key=lambda index: (uses[index].range.lines, -index)))
                lines.setdefault(steps[-1], []).append(line)
        found, pending = set(steps), list(steps)
        while pending:
            use = uses[index := pending.pop()]
            aside = {
                used for used, branch in use.only_in if index in lines and branch.is_passed_over(max(lines[index]))
            }
            pending += (new := set(use.uses) - aside - found)
            found |= new
        if steps and steps[-1] != steps[0]:
            found.update(self._users.get(steps[-1], ()))
        return [uses[index] for index in sorted(found)]

    def whole(self, path: str) -> Range:
        if path not in self.files:
            raise Unresolved(f"There is no readable file {path!r}.{suggestion(path, self.files)}")
        return Range(path, 1, self.files[path].lines)

    def resolve(self, path: str, symbol: str) -> tuple[str, Range]:
        """A symbol's full name and lines. Where the survey knows no symbols, the whole file stands for any."""
        whole, symbols = self.whole(path), self.symbols(path)
        if entry := self.entry(path, symbol):
            return symbol, entry.range
        if not symbol or symbol == MODULE or not symbols:
            return "", whole
        exact = [each for each in symbols if each.name == symbol]
        for each in exact or [each for each in symbols if each.name.endswith(f".{symbol}")]:
            return each.name, each.range
        hint = suggestion(symbol, (each.name for each in symbols))
        raise Unresolved(f"{path} has no symbol {symbol!r}.{hint} Leave the symbol out for the whole file.")
