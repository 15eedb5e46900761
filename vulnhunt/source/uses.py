"""Which parts of a target use which, and so what a change rebinds. Where a name may mean several, it means all."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import msgspec

from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.fingerprints import digest
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import EntryPoint, Range, Use
from vulnhunt.source.imports import Location, Package
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.parts import Alias, Chain, Parts
from vulnhunt.source.reach import COMMON, CONSTRUCTORS, NAMESAKES_MAX

Meaning = int | str  # a part, or the name of something outside the target
_STEPS_MAX = 40
_CLASS_STEPS_MAX = 4
_BRANCHES_MAX = 200


class _Graph:
    def __init__(self, encoded: Mapping[str, bytes], location: Location) -> None:
        self._files = {path: msgspec.msgpack.decode(encoded[path], type=Parts) for path in sorted(encoded)}
        self._imports = {
            name: LANGUAGES[self._files[paths[0]].language].front_end.imports(paths, location)
            for name, paths in grouped((file.front_end, path) for path, file in self._files.items()).items()
            if name
        }
        self.paths = [path for path, file in self._files.items() for _ in file.parts]
        self.parts = [part for file in self._files.values() for part in file.parts]
        self._first = {path: index for index, path in reversed(list(enumerate(self.paths)))}
        self._meant: dict[tuple[str, Chain], list[Meaning]] = {}
        self._depth = 0
        # For each part, what each of its names means.
        self.meanings = [
            {chain: found for chain in part.uses if (found := self._named(path, chain))}
            | {(module, "()"): list(self._imported(path, Alias(module, ()), ())) for module in part.loads}
            for path, part in zip(self.paths, self.parts, strict=True)
        ]
        self._add_members()
        self._add_unnamed()

    def _named(self, path: str, chain: Chain) -> list[Meaning]:
        file = self._files[path]
        if not chain[0] or (chain[0] not in file.names and not file.stars) or self._depth > _STEPS_MAX:
            return []
        if (path, chain) not in self._meant:
            found = self._meant[path, chain] = list[Meaning]()  # a cycle finds what there is so far
            self._depth += 1
            for each in file.names.get(chain[0], ()):
                found += (
                    [self._first[path] + each] if isinstance(each, int) else [*self._imported(path, each, chain[1:])]
                )
            prefix = self._imports[file.front_end].exports
            for star in file.stars if chain[0].startswith(prefix) else ():
                found += [*self._imported(path, Alias(star, (chain[0].removeprefix(prefix),)), chain[1:])]
            self._depth -= 1
            found[:] = dict.fromkeys(found)
        return self._meant[path, chain]

    def _imported(self, path: str, alias: Alias, rest: Chain) -> Iterator[Meaning]:
        chain = (*alias.chain, *rest)[:_STEPS_MAX]
        if not alias.module:
            yield from self._named(path, chain) or [".".join(chain)]
        elif package := self._imports[self._files[path].front_end].find(alias.module, path):
            yield from self._inside(self._files[path].front_end, package, chain)
        else:
            yield ".".join((alias.module, *chain))

    def _inside(self, front_end: str, package: Package, chain: Chain) -> Iterator[Meaning]:
        imports = self._imports[front_end]
        for path in (path for path in package.files if path in self._files):
            found = self._named(path, (imports.exports + chain[0], *chain[1:])) if chain else []
            yield from (found := found or self._named(path, ("exports.default", *chain)) if imports.exports else found)
            if not found and not chain:  # the module itself is handed on
                offered = (name for name in self._files[path].names if name.startswith(imports.exports))
                yield from (each for name in offered for each in self._named(path, (name,)))
        if chain and (inner := imports.submodule(package, chain[0])):
            yield from self._inside(front_end, inner, chain[1:])

    def parent(self, index: int) -> int | None:
        return None if (own := self.parts[index].parent) is None else self._first[self.paths[index]] + own

    def _add_members(self) -> None:
        """An object's class is not known, so a method or a setting is found by its name, if that is rare or near."""
        members = grouped(
            (self._member(index, part.name.rpartition(".")[2]), index)
            for index, part in enumerate(self.parts)
            if part.kind == "method" or (part.kind == "value" and part.name.isupper())
        )
        by_home = grouped(((key, self._home(each)), each) for key, found in members.items() for each in found)
        added: list[tuple[int, Chain, list[int]]] = []
        for index, part in enumerate(self.parts):
            homes: list[int | str] = []
            for chain in part.uses:
                known = self.meanings[index].get(chain, ())
                is_foreign = known and all(isinstance(each, str) for each in known)
                for name in chain[1:]:
                    found = members.get(key := self._member(index, name), [])
                    if (
                        not found
                        or (name.isupper() and known and not is_foreign)
                        or (is_foreign and not name.isupper())
                    ):
                        continue
                    if len(found) > NAMESAKES_MAX or COMMON.fullmatch(name):
                        homes = homes or [posixpath.dirname(self.paths[index]), *self._classes_near(index)]
                        found = [each for home in homes for each in by_home.get((key, home), ())]
                    added.append((index, chain, found))
        for index, chain, found in added:
            if found:
                self.meanings[index][chain] = [*self.meanings[index].get(chain, ()), *found]

    def _member(self, index: int, name: str) -> tuple[str, str]:
        file = self._files[self.paths[index]]
        return file.front_end or file.language, name

    def _home(self, index: int) -> int | str:
        return posixpath.dirname(self.paths[index]) if (parent := self.parent(index)) is None else parent

    def _classes_near(self, index: int) -> list[int]:
        near = level = {index} if (parent := self.parent(index)) is None else {index, parent}
        for _ in range(_CLASS_STEPS_MAX):
            used = (each for user in level for found in self.meanings[user].values() for each in found)
            level = {e for e in used if isinstance(e, int) and self.parts[e].kind in ("value", "class")} - near
            near = near | level
        return sorted(near)

    def _add_unnamed(self) -> None:
        """A part also depends on what is around it, on what alters it, and on methods that only a framework calls."""
        called = {name for part in self.parts for chain in part.uses for name in chain[1:] if name != part.name}
        for index, (path, part) in enumerate(zip(self.paths, self.parts, strict=True)):
            if (parent := self.parent(index)) is not None:
                self.meanings[index]["", "(around)"] = [parent]
                is_hook = part.name in CONSTRUCTORS or not (part.name in called or part.is_property)
                if part.kind == "method" and is_hook:
                    self.meanings[parent].setdefault(("", "(hooks)"), []).append(index)
            for chain in part.alters:
                for each in self._named(path, chain):
                    # `module.setup()` names the whole module, and alters none of it in particular.
                    if isinstance(each, int) and self.paths[each] != path and self.parts[each].name in chain:
                        self.meanings[each].setdefault(("", "(altered)"), []).append(index)

    def range(self, index: int) -> Range:
        return Range(self.paths[index], self.parts[index].first, self.parts[index].last)

    def lines(self, index: int, chains: Iterable[Chain]) -> Iterator[Range]:
        """Where a part uses these names. A table of routes is one statement, of which one row is enough."""
        part = self.parts[index]
        for chain in chains:
            if part.kind == "value" and chain in part.uses:
                yield from (Range(self.paths[index], line, line) for line in part.uses[chain])
            else:
                yield self.range(index)

    def bound(self, index: int) -> dict[Chain, list[object]]:
        """What its names mean, in terms that can be compared between two versions of the target."""

        def told(each: Meaning) -> object:
            if isinstance(each, str):
                return each
            part = self.parts[each]
            return self.paths[each], part.name, part.code if part.kind == "value" else ""

        return {chain: list(map(told, found)) for chain, found in self.meanings[index].items()}

    @cached_property
    def users(self) -> Mapping[int, Sequence[tuple[int, Chain]]]:
        users = defaultdict(list)
        for index, meanings in enumerate(self.meanings):
            for chain, found in meanings.items():
                for each in found:
                    if isinstance(each, int) and each != index:
                        users[each].append((index, chain))
        return users

    def use(self, index: int) -> Use:
        """Its code holds no path of the target's, so a file that moves leaves it as it was."""
        part, meanings = self.parts[index], self.meanings[index]

        def told(chain: Chain) -> object:
            names = sorted(each if isinstance(each, str) else self.parts[each].name for each in meanings.get(chain, ()))
            return names, chain[next((at for at, name in enumerate(chain) if name in names), 0) :]

        foreign = sorted({each for found in meanings.values() for each in found if isinstance(each, str)})
        lines: dict[int, list[int]] = defaultdict(list)
        for chain, found in meanings.items():
            for each in (each for each in found if isinstance(each, int)):
                lines[each] += part.uses.get(chain, [0])
        only_in = (
            (each, branch)
            for branch in part.branches[:_BRANCHES_MAX]
            for each, named in lines.items()
            if branch.first <= named[0] and all(branch.first <= line <= branch.last for line in named)
        )
        code = digest(part.shape, *map(told, part.imported), *foreign)
        return Use(self.range(index), code, tuple(sorted(lines)), tuple(only_in))


def link_uses(
    files: Mapping[str, bytes],
    location: Location,
    base: tuple[Mapping[str, bytes], Location] | None,
    entries: Sequence[EntryPoint],
) -> tuple[tuple[Use, ...], tuple[Range, ...]]:
    """As `Survey.uses` and `Survey.rebound`. `base` is the whole target before the change, if there is one."""
    now = _Graph(files, location)
    rebound = _rebound(now, _Graph(*base), entries) if base else ()
    return tuple(map(now.use, range(len(now.parts)))), rebound


def _rebound(now: _Graph, before: _Graph, entries: Sequence[EntryPoint]) -> tuple[Range, ...]:
    twins = grouped(((before.paths[index], part.name, part.code), index) for index, part in enumerate(before.parts))
    found, reached, pending = Lines(), Lines(), []
    for index, part in enumerate(now.parts):
        if not part.shape:
            continue
        if old := twins.get((now.paths[index], part.name, part.code)):
            was, bound = before.bound(old.pop(0)), now.bound(index)
            if was == bound:
                continue
            for lines in now.lines(index, (chain for chain in was | bound if was.get(chain) != bound.get(chain))):
                found.add(lines)
        elif part.kind != "value":
            reached.add(now.range(index))
        pending.append(index)
    seen = set(pending)
    while pending:
        users = now.users.get(index := pending.pop(), ())
        if not users and now.parts[index].kind in ("function", "route"):
            found.add(now.range(index))  # it may be a handler of a framework that the survey does not know
        for user, chain in users:
            for lines in now.lines(user, [chain]):
                reached.add(lines)
            if user not in seen:
                seen.add(user)
                pending.append(user)
    for entry in entries:
        if any(map(reached.touches, (entry.range, *entry.declared))):
            found.add(entry.range)
    return found.ranges()
