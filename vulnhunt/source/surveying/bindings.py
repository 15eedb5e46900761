"""What one file binds and registers, read from its lowered tree."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import Lowering
from vulnhunt.source.surveying.outline import Outline
from vulnhunt.source.surveying.routes import HTTP_METHODS
from vulnhunt.source.surveying.terms import Kind, Module, Term

_TEXT_LENGTH_MAX = 500
_DATA_ITEMS_MAX = 100


class Bindings(ABC):
    """One worker holds the terms of all files at once, so each language says which are worth keeping."""

    results: ClassVar[tuple[type, ...]] = (tree.Name, tree.Define)  # what a function that makes a router returns
    web: ClassVar[str] = ""  # only in a file that matches are a function's own variables kept

    def __init__(self, path: str, text: str, lowered: Lowering, outline: Outline) -> None:
        self.module = Module(path, imports=lowered.imports, stars=lowered.stars)
        self.is_web = bool(re.search(self.web, text))
        self._lowered, self._scope, self._line = lowered, "", 0
        self._made: dict[int, Term] = {}  # one call in the source is one term, so a router is known by its identity
        self._defined: list[Term] = []
        for index, each in enumerate(lowered.definitions):
            symbol = outline.by_start.get(each.start) if index else None
            name, first = (symbol.name, symbol.range.first) if symbol else ("", each.first)
            kind: Kind = "function" if each.bases is None else "class"
            scope = self._scope_of(each.parent) if index else ""
            self._defined.append(Term(kind, path, scope, name, first=first, last=each.last))
        for index, each in enumerate(lowered.definitions):
            self._read_head(each, self._defined[index])
            self._scope = self._scope_of(index)
            self._read_body(index, each)
        for index, call in reversed(lowered.calls):
            self._scope = self._scope_of(index)
            if self.registers(call, tree.last_name(call.callee)):
                self.module.calls.append(self._term(call))
        for terms in (self.module.calls, self.module.definitions, *self.module.values.values()):
            terms.sort(key=lambda term: term.first)

    @abstractmethod
    def registers(self, call: tree.Call, verb: str) -> bool:
        """Whether a call may register a handler or a router."""

    def _scope_of(self, index: int) -> str:
        """A function that is no symbol has no scope of its own."""
        return self._defined[index].text or self._defined[index].scope

    def _read_head(self, definition: tree.Definition, term: Term) -> None:
        self._scope, self._line = term.scope, definition.first
        term.decorators = tuple(map(self._term, definition.decorators))
        term.parts = tuple(map(self._term, definition.bases or ()))
        if not term.text:
            return
        self.module.definitions.append(term)
        for each in definition.parameters if self.is_web or term.decorators else ():
            given = tuple(self._term(node) for node in (each.annotation, each.default) if node != tree.NOTHING)
            term.parts += (Term("parameter", term.path, term.text, each.name, given, first=term.first),)
            self.module.bind(term.text, each.name, term.parts[-1])

    def _read_body(self, index: int, definition: tree.Definition) -> None:
        keeps_all = self.is_web or not index or definition.bases is not None
        is_method = index > 0 and self._lowered.definitions[definition.parent].bases is not None
        for node in tree.statements(definition.body):
            if isinstance(node, tree.Assign) and (keeps_all or _is_declared(node.value)) and _is_known(node.value):
                self._line = node.line
                self._bind(node.target, node.value, self._defined[index].scope if is_method else self._scope)
            elif isinstance(node, tree.Return) and self.is_web and self._defined[index].text and not node.yields:
                self._line = node.line
                if isinstance(node.value, self.results) and (not isinstance(node.value, tree.Call) or node.value.new):
                    self.module.bind(self._scope, "return", self._term(node.value))

    def _bind(self, target: tree.Node, value: tree.Node, own_object: str) -> None:
        match target:
            case tree.Name(name=name):
                self.module.bind("" if name.startswith("exports.") else self._scope, name, self._term(value))
            case tree.Member(owner=tree.Name(name="self" | "this")):
                self.module.bind(own_object, target.name, self._term(value))
            case tree.Member(owner=tree.Name(name=owner)) if owner.isidentifier():
                self.module.bind(self._scope, f"{owner}.{target.name}", self._term(value))
            case tree.Collection(mapping=True):
                for key, inner in target.items:
                    if isinstance(key, tree.Literal):
                        self._bind(inner, tree.Member(value, str(key.value), self._line), own_object)

    def _term(self, node: tree.Node) -> Term:
        match node:
            case tree.Name():
                return self._new("name", node.name, line=node.line)
            case tree.Member():
                return self._term(node.owner).member(node.name)
            case tree.Literal(value=str(text)):
                return self._new("text", text) if len(text) <= _TEXT_LENGTH_MAX else self._new("other")
            case tree.Literal():
                return self._new("other", str(node.value))
            case tree.Call():
                return self._made.get(id(node)) or self._made.setdefault(id(node), self._call(node))
            case tree.Define():
                return self._defined[node.index]
            case tree.Import():
                return self._new("import", node.module)
            case tree.Collection():
                return self._collection(node)
            case tree.Text(parts=()):
                return self._new("text")
            case tree.Text(parts=(tree.Literal() as inner,)) | tree.Block(body=(inner,)) | tree.Assign(value=inner):
                return self._term(inner)
            case tree.Text():
                return self._new("sum", parts=node.parts)
            case tree.Operation(operator="+"):
                return self._new("sum", parts=(node.left, node.right))
            case tree.Operation(operator="|" | "&"):  # as in `IsAdmin | IsOwner`
                return self._new("other", node.operator, parts=(node.left, node.right))
            case tree.Index(key=key) if key:  # as in `Annotated[User, Depends(caller)]`
                return self._new("list", parts=(node.owner, key))
        return self._new("other")

    def _new(self, kind: Kind, text: str = "", parts: Sequence[tree.Node] = (), line: int = 0) -> Term:
        line, terms = line or self._line, tuple([self._term(each) for each in parts])
        last = max(line, terms[-1].last) if terms else line
        return Term(kind, self.module.path, self._scope, text, terms, first=line, last=last)

    def _call(self, node: tree.Call) -> Term:
        before, after = node.arguments[: node.spread_at], node.arguments[node.spread_at :]
        spread = [value for name, value in node.keywords if name == "*"]
        call = self._new("call", parts=(node.callee, *before, *spread, *after), line=node.line)
        call.keywords = tuple((name, self._term(value)) for name, value in node.keywords if name not in ("*", "**"))
        call.last = node.last_line
        return call

    def _collection(self, node: tree.Collection) -> Term:
        if len(node.items) > _DATA_ITEMS_MAX and _is_data(node):
            return self._new("other")
        if not node.mapping:
            return self._new("list", parts=[value for _, value in node.items])
        mapping = self._new("mapping")
        mapping.keywords = tuple((self._term(key).text, self._term(value)) for key, value in node.items if key)
        return mapping


def _is_declared(value: tree.Node) -> bool:
    return isinstance(value.owner if isinstance(value, tree.Member) else value, tree.Define | tree.Import)


def _is_known(value: tree.Node) -> bool:
    """Not so for a variable that is only declared, or that a loop sets."""
    return value != tree.NOTHING and not (isinstance(value, tree.Index) and value.key is None)


def _is_data(node: tree.Node) -> bool:
    if isinstance(node, tree.Collection):
        return all(_is_data(value) for _, value in node.items)
    return isinstance(node, tree.Literal) or node == tree.NOTHING


class PythonBindings(Bindings):
    results = (tree.Name, tree.Collection, tree.Operation)
    web = (
        r"flask|fastapi|starlette|aiohttp|tornado|urlpatterns|django\.(conf\.)?urls"
        r"|Blueprint|_router|add_url_rule|Depends\(|Security\("
    )
    _verbs: ClassVar[set[str]] = {
        *("add_url_rule", "register_blueprint", "include_router", "add_resource", "add_namespace", "add_api_route"),
        *("add_route", "add_view", "add_subapp", "add_routes", "add_websocket_route", "add_api_websocket_route"),
        *("add_get", "add_post", "add_put", "add_patch", "add_delete", "add_head", "add_options"),
        *("path", "re_path", "url", "Route", "WebSocketRoute", "Mount", "Api", "init_app", "Application", "Fire"),
        *("add_handlers", "register", "mount", "before_request", "parse_args", "parse_known_args", "getopt", "docopt"),
    }
    _web_verbs: ClassVar[set[str]] = {"get", "post", "put", "patch", "delete", "route", "view", "__init__", "run"}

    def __init__(self, path: str, text: str, lowered: Lowering, outline: Outline) -> None:
        super().__init__(path, text, lowered, outline)
        first, last = lowered.main
        if first:
            self.module.bind("", "__main__", Term("function", path, text="__main__", first=first, last=last))
        for index, words in enumerate(lowered.words):
            if {"sys", "argv"} <= words:  # as good as a call that parses the command line
                line = lowered.definitions[index].first if index else first
                self.module.calls.append(Term("name", path, self._scope_of(index), "argv", first=line, last=line))

    def registers(self, call: tree.Call, verb: str) -> bool:
        match call.callee, call.arguments:
            case tree.Member(tree.Name(table), "append" | "extend"), (added,) if self.is_web and "pattern" in table:
                rows = self._term(added) if verb == "extend" else self._new("list", parts=[added], line=call.line)
                self.module.bind(self._scope, table, rows)
            case tree.Call(), _:  # a decorator applied by hand
                return True
        return verb in self._verbs or (self.is_web and verb in self._web_verbs)


class ScriptBindings(Bindings):
    _verbs: ClassVar[set[str]] = {
        "all",
        "del",
        "ws",
        "use",
        "route",
        "register",
        "createServer",
        "on",
        "setGlobalPrefix",
        *("tool", "registerTool", "setRequestHandler"),
    }

    def __init__(self, path: str, text: str, lowered: Lowering, outline: Outline) -> None:
        super().__init__(path, text, lowered, outline)
        self.module.reads_address = bool(re.search("[pP]arams|ServerSideProps", text)) and "use client" not in text
        for index, each in enumerate(lowered.definitions if "use server" in text else ()):
            if tree.Literal("use server") in tree.flattened(each.body):
                exports = [terms[0] for name, terms in self.module.values.items() if name.startswith("exports.")]
                self.module.on_server = [*self.module.on_server, *([self._defined[index]] if index else exports)]

    def registers(self, call: tree.Call, verb: str) -> bool:
        given = [each.name for each in call.arguments[:1] if isinstance(each, tree.Name)]
        is_handed_router = any(re.search(r"(?i)app|router|server|api|fastify", name) for name in given)
        return verb in HTTP_METHODS or verb in self._verbs or is_handed_router


class GoBindings(Bindings):
    results = (tree.Name, tree.Define, tree.Call)
    _verbs: ClassVar[set[str]] = {
        *("any", "all", "handle", "handlefunc", "handler", "handlerfunc", "method", "methodfunc", "methods"),
        *("use", "mount", "route", "group", "parse", *HTTP_METHODS),
    }

    def registers(self, call: tree.Call, verb: str) -> bool:
        given = (tree.last_name(each.callee if isinstance(each, tree.Call) else each) for each in call.arguments)
        router = r"(?i)r|e|g|v\d|\w{0,20}(app|router|mux|api|group|engine)"
        return verb.lower() in self._verbs or any(re.fullmatch(router, name) for name in given)
