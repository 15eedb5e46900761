"""Expressions, cut down to what it takes to follow a route to its handler."""

from typing import Literal

from msgspec import Struct

Kind = Literal[
    "name",
    "member",
    "call",
    "text",
    "list",
    "mapping",
    "sum",
    "function",
    "class",
    "import",
    "module",
    "foreign",
    "parameter",
    "other",
]


class Term(Struct, eq=False, array_like=True, gc=False):
    """`parts` are a member's owner, a call's callee and arguments, a class's bases, a function's parameters,
    or a parameter's type and default."""

    kind: Kind
    path: str
    scope: str = ""
    text: str = ""
    parts: tuple["Term", ...] = ()
    keywords: tuple[tuple[str, "Term"], ...] = ()
    first: int = 0
    last: int = 0
    decorators: tuple["Term", ...] = ()

    def keyword(self, *names: str) -> "Term | None":
        return next((value for name, value in self.keywords if name in names), None)

    def argument(self, position: int, *names: str) -> "Term | None":
        return self.parts[position + 1] if 0 <= position < len(self.parts) - 1 else self.keyword(*names)

    @property
    def callee(self) -> "Term":
        return self.parts[0] if self.kind == "call" else self

    @property
    def verb(self) -> str:
        """The last name of what is named or called."""
        return self.callee.text.rpartition(".")[2]

    @property
    def receiver(self) -> "Term | None":
        return self.callee.parts[0] if self.callee.kind == "member" else None

    @property
    def spelling(self) -> str:
        """Its dotted name, without arguments."""
        if self.kind == "call":
            return self.callee.spelling
        if self.kind == "member":
            return f"{self.parts[0].spelling}.{self.text}".lstrip(".")
        return self.text if self.kind in ("name", "function", "class", "foreign") else ""

    def member(self, name: str) -> "Term":
        return Term("member", self.path, self.scope, name, (self,), first=self.first, last=self.last)


class Module(Struct, gc=False):
    """What one file binds, by name dotted from its top, and the calls in it that may register something."""

    path: str
    values: dict[str, list[Term]] = {}
    definitions: list[Term] = []
    calls: list[Term] = []
    imports: dict[str, list[str]] = {}  # as `Lowering.imports`
    stars: list[str] = []  # modules all of whose names it takes
    on_server: list[Term] = []  # what a browser may run directly: "use server" functions, or a whole PHP file
    reads_address: bool = False  # as a page, it is run on the server and may use the request

    def bind(self, scope: str, name: str, value: Term) -> None:
        self.values.setdefault(f"{scope}.{name}" if scope else name, []).append(value)
