"""Entry points of Django and its REST framework."""

import re
from functools import partial

from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.python_routers import class_guards, decorator_guards, unwrap, view_methods
from vulnhunt.source.surveying.routes import Entries
from vulnhunt.source.surveying.terms import Term

_ROWS = ("path", "re_path", "url")
_ONLY = {"require_GET": ["get"], "require_POST": ["post"], "require_safe": ["get", "head"]}
_ACTIONS = {
    "list": ("get", False),
    "create": ("post", False),
    "retrieve": ("get", True),
    "update": ("put", True),
    "partial_update": ("patch", True),
    "destroy": ("delete", True),
}
_SIGN_IN = "LoginRequiredMiddleware"
_EXEMPT = re.compile("(?i)public|not_?required|login_exempt")
_EXEMPTING = re.compile(r"\w*(?:PUBLIC|EXEMPT|OPEN|IGNORE)\w*_(?:URLS|PATHS|VIEWS|NAMES)")
_FIXED_START = re.compile(r"^\^?([\w/-]*)")
_PLAIN_VIEWS = ("View", "TemplateView", "ListView", "DetailView", "FormView", "CreateView", "UpdateView", "DeleteView")
_DEPTH_MAX = 12
_VISITS_MAX = 8


class Urls:
    def __init__(self, project: Project, entries: Entries) -> None:
        self.project, self.entries = project, entries
        self._visits: dict[Term, int] = {}
        self._viewsets: dict[Term, list[Term]] = {}
        # Only if every list of middleware has it, since any of them may be the one that is deployed.
        lists = [
            self._setting(path, "MIDDLEWARE") for path, each in project.modules.items() if "MIDDLEWARE" in each.values
        ]
        lists = [each for each in lists if any("AuthenticationMiddleware" in name for name in each)]
        self._signs_in = bool(lists) and all(any(name.endswith(f".{_SIGN_IN}") for name in each) for each in lists)
        self._open_starts = [
            _FIXED_START.findall(text)[0].lstrip("/") if name.endswith(("URLS", "PATHS")) else ""
            for path, module in project.modules.items()
            for name in module.values
            if self._signs_in and _EXEMPTING.fullmatch(name)
            for text in self._setting(path, name) or [""]
        ]

    def _setting(self, path: str, name: str) -> list[str]:
        return [text for value in self.project.modules[path].values[name] for text in self.project.texts(value)]

    def _by_middleware(self, route: str, view: Term, *definitions: Term) -> tuple[str, ...]:
        """The guard of every view that no decorator or setting exempts."""
        if not self._signs_in:
            return ()
        marks = [view, *(each for definition in definitions for each in definition.decorators)]
        marks += [part for each in marks for part in each.parts]
        is_open = any(_EXEMPT.search(each.spelling) for each in marks) or any(
            route.lstrip("/").startswith(start) or not route for start in self._open_starts
        )
        return () if is_open else (_SIGN_IN,)

    def survey(self) -> None:
        project, rows = self.project, []
        for module in project.modules.values():
            for call in module.calls:
                if self._is_row(call):
                    rows.append(call)
                elif call.verb == "register" and call.receiver and call.argument(1, "viewset"):
                    router = project.resolve(call.receiver)
                    if router.verb.endswith("Router"):
                        self._viewsets.setdefault(router, []).append(call)
        included = {inner for row in rows for inner in self._included(row) or ()}
        for row in (*(row for row in rows if row not in included), *rows):
            if row not in self._visits:
                self._visit(row, "/", 0)
        for router in self._viewsets:
            if router not in self._visits:
                self._visit(router, "/", 0)

    def _is_row(self, term: Term) -> bool:
        if term.kind != "call" or term.verb not in _ROWS or not term.argument(1, "view"):
            return False
        return self.project.origin(term).startswith("django") or "urlpatterns" in self.project.modules[term.path].values

    def _included(self, row: Term) -> list[Term] | None:
        project, view = self.project, row.argument(1, "view")
        if not view or not (view.verb == "include" or (view.kind == "member" and view.text == "urls")):
            return None
        if not (inner := view.argument(0, "arg") if view.kind == "call" else view):
            return []
        if inner.kind == "list" and len(inner.parts) == 2 and inner.parts[1].kind == "text":
            inner = inner.parts[0]
        if (name := project.text(inner)) is not None:
            inner = project.imported(name, row.path)
        if project.resolve(inner).kind == "module":
            inner = project.resolve(inner).member("urlpatterns")
        items = project.items(inner)
        items += [
            row
            for item in items
            if item.verb.endswith("patterns")
            for part in item.parts[1:]
            for row in project.items(part)
        ]
        return [
            project.resolve(item.parts[0] if item.kind == "member" and item.text == "urls" else item) for item in items
        ]

    def _visit(self, row: Term, prefix: str | None, depth: int) -> None:
        self._visits[row] = self._visits.get(row, 0) + 1
        if depth > _DEPTH_MAX or self._visits[row] > _VISITS_MAX:
            return
        for registered in self._viewsets.get(row, ()):
            self._viewset(row, registered, prefix)
        if not self._is_row(row):
            return
        route = self._extend(prefix, row.argument(0, "route", "regex"), is_pattern=row.verb != "path")
        if (included := self._included(row)) is not None:
            for inner in included:
                self._visit(inner, route, depth + 1)
        elif view := row.argument(1, "view"):
            self._view(view, route or "", row)

    def _extend(self, prefix: str | None, term: Term | None, is_pattern: bool) -> str | None:
        if prefix is None or (text := self.project.text(term)) is None:
            return None
        return prefix + (text.removeprefix("^").removesuffix("$") if is_pattern else text)

    def _view(self, view: Term, route: str, row: Term) -> None:
        project, add = self.project, partial(self.entries.add, at=row)
        if view.kind == "text" and "." in view.text:  # before Django 1.10
            module, _, name = view.text.rpartition(".")
            view = project.imported(module, view.path).member(name)
        handler, guards = unwrap(project, view)
        if handler is None:
            return
        if handler.kind == "function":
            guards += decorator_guards(project, handler.decorators)
            if not any(each.verb == "api_view" for each in handler.decorators):  # the REST framework exempts its own
                guards += self._by_middleware(route, view, handler)
            add(handler, "django", route, self._allowed(handler), guards)
            return
        guards += class_guards(project, handler)
        lineage = project.lineage(handler)
        if all(base.verb in _PLAIN_VIEWS for base in lineage if base.kind == "foreign"):
            guards += self._by_middleware(route, view, *lineage, *project.members(handler, "dispatch"))
        methods = view_methods(project, handler)
        if view.verb == "as_view" and (actions := view.argument(0, "actions")):
            named = ((verb, project.members(handler, name.text)) for verb, name in actions.keywords)
            methods = [(verb, project.resolve(bound[-1])) for verb, bound in named if bound]
        for verb, method in methods:
            add(method, "django", route, [verb], (*guards, *decorator_guards(project, method.decorators)))
        if not methods or self._is_generic(handler):
            add(handler, "django", route, (), guards)

    def _is_generic(self, view: Term) -> bool:
        """Whether it inherits handlers from the framework, which answer by what the class declares."""
        bases = [base.verb for base in self.project.lineage(view) if base.kind == "foreign"]
        plain = ("View", "APIView", "GenericAPIView", "ViewSet", "GenericViewSet")
        return any(base.endswith(("View", "ViewSet", "ModelMixin")) and base not in plain for base in bases)

    def _allowed(self, function: Term) -> list[str]:
        for decorator in function.decorators:
            if decorator.verb in ("api_view", "require_http_methods"):
                given = decorator.argument(0, "http_method_names", "request_method_list")
                return self.project.texts(given) if given else ["get"]
            if decorator.verb in _ONLY:
                return _ONLY[decorator.verb]
        return []

    def _viewset(self, router: Term, registered: Term, prefix: str | None) -> None:
        project = self.project
        view = project.resolve(registered.argument(1, "viewset") or registered)
        if view.kind != "class":
            return
        start = self._extend(prefix, registered.argument(0, "prefix"), is_pattern=True)
        slash = "" if (option := router.keyword("trailing_slash")) and option.text == "False" else "/"
        key = next(
            (project.text(v) for n in ("lookup_url_kwarg", "lookup_field") for v in project.members(view, n)), "pk"
        )
        guards = class_guards(project, view)

        def route(is_detail: bool, tail: str = "") -> str:
            parts = ((start or "").rstrip("/"), *([f"<{key}>"] * is_detail), *([tail] * bool(tail)))
            return "" if start is None else "/".join(parts) + slash

        for name, (verb, is_detail) in _ACTIONS.items():
            for method in project.members(view, name)[-1:]:
                if method.kind == "function":
                    own = decorator_guards(project, method.decorators)
                    self.entries.add(method, "django", route(is_detail), [verb], (*guards, *own))
        for base in project.lineage(view):
            names = project.member_names(base) if base.kind == "class" else ()
            methods = [method for name in names for method in project.members(base, name)]
            for method, action in ((m, d) for m in methods for d in m.decorators):
                if action.verb == "action":
                    tail = project.text(action.keyword("url_path")) or method.verb
                    is_detail = bool((detail := action.keyword("detail")) and detail.text == "True")
                    verbs = project.texts(action.argument(0, "methods")) or ["get"]
                    given = action.keyword("permission_classes")
                    own = decorator_guards(project, project.items(given)) if given else guards
                    self.entries.add(method, "django", route(is_detail, tail), verbs, own)
        if self._is_generic(view):
            self.entries.add(view, "django", route(False), (), guards)
