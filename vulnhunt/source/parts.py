"""One file cut into parts: its statements, methods and route handlers, with the names that each binds and uses."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeGuard

import msgspec
from ast_grep_py import SgNode
from msgspec import Struct

from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.fingerprints import code_of, digest
from vulnhunt.method.target.survey import Branch, Symbol
from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import lines_of
from vulnhunt.source.lowering.common import parts as children
from vulnhunt.source.parsing import Parsed

Chain = tuple[str, ...]  # `a.b.c`; its first name is empty if it follows something that has none, as in `f().b`

_MASKED = {"python": ("comment", "string_content", "block"), "script": ("comment", "string_fragment")}
_CHAIN = re.compile(r"(?=[\w$.])(\.(?<!\.\.)\s*+|(?<![\w$]))((?!\d)[\w$]++(?:[?!]?\.(?!\d)[\w$]++){0,8}+)")
_LAYOUT = re.compile(r',(?=[)\]}])|;|""""""')
_LOADED = re.compile(r"""\b(?:require|import)\(\s*['"`]([^'"`\s]{1,300})['"`]\s*\)""")
_ROUTE_VERBS = "get|post|put|patch|delete|del|head|options|all|route|api_route|websocket"
_ROUTE_DECORATOR = re.compile(rf"\s*@[\w.]+\.({_ROUTE_VERBS})\(")
# A call of any other method at the top of a file may change its object, as `app.use(check)` and `HOSTS.add("*")` do.
_LEAVES_ALONE = re.compile(rf"{_ROUTE_VERBS}|add_(url_rule|resource|\w*route)|run|listen|log|debug|info|warn\w*|error")
_PROPERTY = re.compile(r"\s*@[\w.]*property\b")
_HOOK = re.compile(r"\s*@(\w+)\.(?:before_|middleware|register|url_value_)")


class Part(Struct, kw_only=True):
    kind: Literal["value", "function", "class", "method", "route"]
    name: str
    first: int
    last: int
    shape: str = ""  # a hash of its own text, less layout, comments and `imported`
    imported: list[Chain] = []  # each mention of what the file imports, in order
    parent: int | None = None
    is_property: bool = False
    uses: dict[Chain, list[int]] = {}  # with the lines that name each
    loads: list[str] = []  # modules that it imports in the midst of an expression
    alters: list[Chain] = []
    branches: list[Branch] = []

    @property
    def code(self) -> str:
        return digest(self.shape, self.imported)


class Alias(Struct, frozen=True):
    """A name for `chain` in `module`, or in the same file if there is no module."""

    module: str
    chain: Chain


class Parts(Struct):
    front_end: str
    language: str
    parts: list[Part] = []
    names: dict[str, list[int | Alias]] = {}  # what binds each top-level name, in order
    stars: list[str] = []


def parts_of(parsed: Parsed) -> bytes | None:
    """Encoded, since only the worker that links them need hold their objects."""
    if parsed.file.purpose != "code":
        return None
    found = Parts(parsed.language.front_end_name, parsed.file.language)
    if found.front_end in _MASKED:
        _Cutter(parsed, found).cut()
    else:
        lines, last = parsed.text.split("\n"), 0
        for each in parsed.outline.by_start.values():
            if each.kind == "function" and each.range.last > last:
                first, last = each.range.first, each.range.last
                uses: dict[Chain, list[int]] = {("", name): [first] for name in each.calls}
                code = code_of(lines, first, last)
                found.parts.append(Part(kind="method", name=each.name, first=first, last=last, shape=code, uses=uses))
    return msgspec.msgpack.encode(found)


def _masked(text: str, nodes: Iterable[SgNode]) -> list[str]:
    """Its lines with no comments, a number for each string, and a brace where an indented block ends."""
    edits = []
    for node in nodes:
        kind, span = node.kind(), node.range()
        start, end = span.start.index, span.end.index
        if kind == "block":
            edits.append((end, end, " }"))
        elif kind == "comment" or (text[start - 3 : start] == '"""' and _is_statement(node.parent())):
            edits.append((start, end, ""))
        else:
            edits.append((start, end, f"0{hashlib.sha256(text[start:end].encode(errors='replace')).hexdigest()[:16]}"))
    kept, at = list[str](), 0
    for start, end, instead in sorted(edits):
        kept += text[at:start], instead, "\n" * text.count("\n", start, end)
        at = max(at, end)
    return "".join((*kept, text[at:])).split("\n")


def _is_statement(node: SgNode | None) -> bool:
    return bool(node and (parent := node.parent()) and parent.kind() == "expression_statement")


def _branches(statements: Iterable[SgNode], is_braced: bool) -> Iterator[Branch]:
    """Less any line that a branch shares with a condition."""
    for node in statements:
        if not (others := node.field_children("alternative")):
            continue
        bodies = []
        for clause in (node, *others):
            first, last = lines_of(clause.field("consequence") or clause)
            bodies.append(
                (max(first, lines_of(clause.field("condition") or node.child(0) or node)[1] + 1), last - is_braced)
            )
        yield from (Branch(first, last, bodies[0][0], bodies[-1][1]) for first, last in bodies if first <= last)


def _chain(node: tree.Node) -> Alias | None:
    match node:
        case tree.Import():
            return Alias(node.module, ())
        case tree.Name():
            return Alias("", (node.name,))
        case tree.Member() if owner := _chain(node.owner):
            return Alias(owner.module, (*owner.chain, node.name))
        case tree.Index():
            return _chain(node.owner)
        case tree.Block(body=(inner,)):
            return _chain(inner)
    return None


def _aliases(target: tree.Node, value: tree.Node) -> Iterator[tuple[str, Alias]]:
    """What an assignment imports or exports."""
    match target, value:
        case tree.Collection(mapping=True, items=items), _:
            for key, inner in items:
                yield from _aliases(inner, tree.Member(value, str(key.value), 0) if _is_key(key) else value)
        case tree.Name(name="exports.default"), tree.Collection(mapping=True, items=items):
            for key, inner in items:
                yield from _aliases(tree.Name(f"exports.{key.value}"), inner) if _is_key(key) else ()
        case tree.Name(name=name), _ if (alias := _chain(value)) and (alias.module or name.startswith("exports.")):
            yield name, alias


def _may_alias(node: tree.Node) -> TypeGuard[tree.Assign]:
    """Most statements are ruled out here, far quicker than by `_aliases`."""
    return type(node) is tree.Assign and type(node.value) not in (tree.Call, tree.Define, tree.Literal, tree.Operation)


def _is_key(node: tree.Node | None) -> TypeGuard[tree.Literal]:
    return isinstance(node, tree.Literal)


class _Cutter:
    def __init__(self, parsed: Parsed, found: Parts) -> None:
        self._parsed, self._found, self._parts = parsed, found, found.parts
        kinds = _MASKED[found.front_end]
        nodes = parsed.syntax.find_all(any=[{"kind": kind} for kind in (*kinds, "if_statement")])  # one walk for both
        by_use = grouped((node.kind() in kinds, node) for node in nodes)
        self._lines, self._ifs = _masked(parsed.text, by_use[True]), by_use[False]
        self._written = parsed.text.split("\n")
        self._starts: list[int] = []
        self._imported: set[str] = set()

    def cut(self) -> None:
        only_imports = set()
        for node in children(self._parsed.syntax):
            first, last = lines_of(node)
            if self._parts and first <= self._parts[-1].last:
                self._parts[-1].last = last
                only_imports.discard(len(self._parts) - 1)
            else:
                only_imports |= {len(self._parts)} if node.kind().startswith("import_") else set()
                self._parts.append(Part(kind="value", name="", first=first, last=last))
        self._starts = [part.first for part in self._parts]
        if self._parts:
            self._bind()
            self._split(self._parsed.outline.by_start.values())
        for branch in _branches(self._ifs, is_braced=self._found.front_end == "script"):
            inner = (part for part in self._parts[len(self._starts) :] if part.first <= branch.first <= part.last)
            next(inner, self._parts[self._at(branch.first)]).branches.append(branch)
        taken: dict[int, set[int]] = {}
        for part in self._parts:
            if part.parent is not None:
                taken.setdefault(part.parent, set()).update(range(part.first, part.last + 1))
        for index, part in enumerate(self._parts):
            if index not in only_imports:
                numbers, others = range(part.first, min(part.last, len(self._lines)) + 1), taken.get(index)
                self._read(part, [n for n in numbers if n == part.first or n not in others] if others else numbers)

    def _at(self, line: int) -> int:
        return max(0, bisect_right(self._starts, line) - 1)

    def _note(self, name: str, binder: int | Alias) -> None:
        if binder not in (known := self._found.names.setdefault(name, []))[-1:]:
            known.append(binder)
        if isinstance(binder, Alias):
            self._imported.add(name)

    def _bind(self) -> None:
        lowered = self._parsed.lowered
        self._found.stars = lowered.stars
        for number, definition in enumerate(lowered.definitions):
            for node in tree.statements(definition.body):
                aliases = dict(_aliases(node.target, node.value)) if _may_alias(node) else {}
                for name, alias in aliases.items():
                    self._note(name, alias)
                if not number and isinstance(node, tree.Assign | tree.Call):
                    self._statement(node, aliases)

    def _statement(self, node: tree.Assign | tree.Call, aliases: Iterable[str]) -> None:
        index, altered = self._at(node.line), None
        part = self._parts[index]
        if isinstance(node, tree.Call):
            if isinstance(node.callee, tree.Member) and not _LEAVES_ALONE.fullmatch(node.callee.name):
                altered = _chain(node.callee.owner)
        elif isinstance(node.target, tree.Member | tree.Index):
            altered = _chain(node.target)
        else:
            # Which import of several takes effect is up to the statement around them.
            is_chosen = re.match(r"(if|try|with|for|while|match|switch)\b", self._lines[part.first - 1])
            for name in sorted(tree.bound_names(tree.Assign(node.target, tree.NOTHING, 0))):
                if name and (is_chosen or name not in aliases):
                    part.name = part.name or name
                    self._note(name, index)
        if altered and not altered.module and part.first != self._parsed.lowered.main[0]:
            part.alters.append(altered.chain)
            self._note(altered.chain[0], index)

    def _split(self, symbols: Iterable[Symbol]) -> None:
        """Methods and route handlers stand alone, so that one's change is not a change of its neighbours."""
        done = 0
        for symbol in symbols:
            first, last, index = symbol.range.first, symbol.range.last, self._at(symbol.range.first)
            outer, (owner, _, name) = self._parts[index], symbol.name.rpartition(".")
            if symbol.name == outer.name.removeprefix("exports.") and outer.kind == "value":
                outer.kind = symbol.kind
                if symbol.kind == "function" and (hook := _HOOK.match(self._lines[first - 1])):
                    outer.alters.append((hook[1],))
                    self._note(hook[1], index)
            elif symbol.kind == "function" and first > done:
                is_route = bool(re.search(rf"(^|\.)({_ROUTE_VERBS}) /", symbol.name))
                if is_route or _ROUTE_DECORATOR.match(self._lines[first - 1]):
                    self._parts.append(Part(kind="route", name=symbol.name, first=first, last=last, parent=index))
                    done = last
                elif outer.kind == "class" and owner == outer.name.removeprefix("exports."):
                    self._parts.append(Part(kind="method", name=name, first=first, last=last, parent=index))
                    self._parts[-1].is_property = bool(_PROPERTY.match(self._lines[first - 1]))
                    done = last

    def _read(self, part: Part, numbers: Sequence[int]) -> None:
        names, has_stars, text = self._found.names, bool(self._found.stars), []
        for number in numbers:
            if not (line := self._lines[number - 1].strip()):
                continue
            pieces = _CHAIN.split(line)  # what comes before a chain, its leading dot, the chain, and so on
            for at in range(2, len(pieces), 3):
                dot, written = pieces[at - 1 : at + 1]
                if dot or "." in written or written in names or has_stars:
                    chain = tuple(f"{dot and '.'}{written}".replace("?", "").replace("!", "").split("."))
                    if number not in (lines := part.uses.setdefault(chain, []))[-1:]:
                        lines.append(number)
                    if chain[0] in self._imported:
                        part.imported.append(chain)
                        pieces[at - 1 : at + 1] = "", "<imported>"
            text += pieces
            if "import(" in line or "require(" in line:
                part.loads += _LOADED.findall(self._written[number - 1])
        bare = "".join("".join(text).split()).replace("'", '"')
        part.shape = digest(_LAYOUT.sub("", bare))
