"""The target's modules in one language, and the scopes in which names are looked up."""

from __future__ import annotations

import re
from collections.abc import Mapping

import msgspec
from msgspec import Struct

from vulnhunt.analyst.flow.values import HOLE, Referent, Value
from vulnhunt.source.imports import Imports, Package
from vulnhunt.source.lowering import tree


class Module(Struct, frozen=True, array_like=True):
    path: str
    family: str  # the rule file that serves its language
    definitions: tuple[tree.Definition, ...]
    stars: tuple[str, ...] = ()  # modules whose every name it imports
    serves: bool = False  # it shows signs of a web framework, so its `request` comes from outside
    reading_input: frozenset[int] = frozenset()  # the definitions whose text names what outside input arrives in
    handed_on: tuple[tree.Node, ...] = ()  # what its top level passes to a call, or stores under a key
    listeners: tuple[tuple[str, int, tree.Node], ...] = ()  # an event, the definition that listens, and with what
    is_page: bool = False  # it stands for a template


class Lowered(Struct, frozen=True):
    """A module that is decoded only if it is needed, and what tells whether it is."""

    family: str  # its rule file, which is named after one of the languages that it serves
    module: bytes
    functions: tuple[tuple[str, int, bool], ...]  # the name and index of each, and whether an object may hold it
    dangerous: tuple[int, ...]  # the definitions whose text names a call that runs a command, code or a statement
    near_sinks: tuple[int, ...]  # the outermost functions whose text names a sink that a caller's data may reach
    near_markup: tuple[int, ...]  # and those that name a sink for HTML
    calls: tuple[tuple[str, int], ...]  # each name that is called, with the outermost function that calls it
    public: frozenset[int]  # the functions that other code can call
    middleware: tuple[int, ...]  # the definitions that set a member of the request
    events: frozenset[str]  # those that it listens for
    registers: bool  # it may put a function in a table
    reads_input: bool
    serves: bool

    @property
    def is_worth_following(self) -> bool:
        return bool(self.reads_input or self.dangerous or self.near_sinks or self.near_markup)


MISSING = "<missing>"  # starts the name of a module of the target's own that is not among those analysed
_NOT_WRITTEN_BY_HAND = re.compile(r"generated|_pb2?\b|\.(?:json|s?css|svg|png|ya?ml|html|txt|md)$")

_DECODER = msgspec.msgpack.Decoder(Module)


class Scope:
    """The variables of one definition.

    A running function sets them as it goes. A module, a class, or a function that is only known as the home of another
    is `lazy`: each of its names is worked out when first needed, from the statements that bind it.
    """

    def __init__(self, module: Module, index: int, parent: Scope | None, *, lazy: bool = False) -> None:
        self.module, self.index, self.parent = module, index, parent
        self.definition = module.definitions[index]
        self.variables: dict[str, Value] = {}
        self.pending: dict[str, list[tree.Node]] = {}
        self.running = False
        for statement in tree.flattened(self.definition.body) if lazy else ():
            for name in tree.bound_names(statement):
                self.pending.setdefault(name, []).append(statement)


class Program:
    def __init__(self, lowered: Mapping[str, bytes], imports: Imports) -> None:
        self._lowered, self.imports = lowered, imports
        self._scopes: dict[tuple[str, int], Scope] = {}

    def scope(self, path: str, index: int = 0) -> Scope:
        """The lazy scope of a definition."""
        if (path, index) not in self._scopes:
            module = self.scope(path).module if index else _DECODER.decode(self._lowered[path])
            parent = self.scope(path, module.definitions[index].parent) if index else None
            self._scopes[path, index] = Scope(module, index, parent, lazy=True)
        return self._scopes[path, index]

    def top_level(self, package: Package | None) -> Scope | None:
        return self.scope(package.files[0]) if package and package.files else None

    def imported(self, name: str, importer: str) -> Value:
        """A computed name may mean several modules, when only its last part is unknown."""
        if HOLE in name:
            start, _, last = name.rpartition(self.imports.separator)
            package = self.imports.find(start, importer) if start and HOLE not in start else None
            inside = self.imports.modules_in(package) if package else {}
            found = tuple(dict.fromkeys(module for each, module in inside.items() if fits(each, last)))
            return Value(referents=found or ("?<module>",))
        if package := self.imports.find(name, importer):
            return value_of(package)
        if self.imports.is_own(name) and not _NOT_WRITTEN_BY_HAND.search(name):
            return Value(referents=(MISSING,))
        return Value(referents=() if name.startswith(".") else (_dotted(name),))


def value_of(package: Package) -> Value:
    """Where a library may be meant instead, what the target's own module lacks is taken to be the library's."""
    referents: tuple[Referent, ...] = (package, _dotted(package.library)) if package.library else (package,)
    return Value(referents=referents)


def _dotted(name: str) -> str:
    return name.removeprefix("node:").replace("/", ".")


def fits(name: str, text: str) -> bool:
    """Whether a partly known text may be this name."""
    if HOLE not in text:
        return name == text
    return name.startswith(text.partition(HOLE)[0]) and name.endswith(text.rpartition(HOLE)[2])
