"""What the analysis of a snapshot gives the analyst's roles. `analysis.analyse` computes it."""

from typing import Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.records import Level
from vulnhunt.method.target.survey import EntryPoint

SinkKind: TypeAlias = Literal[
    "sql", "nosql", "command", "code", "template", "path", "deserialisation", "xml", "xpath", "ldap",
    "ssrf", "redirect", "xss", "header", "regex",
]  # fmt: skip

# `argument` is a parameter of the entry point whose origin is not known; `url` is the whole path or address.
Channel: TypeAlias = Literal["query", "form", "json", "path", "header", "cookie", "body", "file", "url", "argument"]

PASSED_TO = "The input is passed to "  # how a step of a trace begins that goes into a function of the target


class Place(Struct, frozen=True):
    file: str
    line: int
    description: str


class Input(Struct, frozen=True, order=True):
    channel: Channel
    name: str = ""  # empty when it is the whole channel, or not a literal


class Sink(Struct, frozen=True, kw_only=True):
    kind: SinkKind
    file: str
    line: int  # where the call starts
    last_line: int
    call: str  # what is called, with imports resolved: `subprocess.run`, `sqlite3.connect().execute`; or `return`


class Described(Struct, frozen=True, kw_only=True):
    """What is said of a weakness, wherever it is found."""

    attack_class: str
    cwe: int
    severity: Level  # if it is proved
    title: str
    description: str
    attacker: str
    affected: str  # the principal who is harmed
    intended: str  # how the code should behave
    fix: str
    regression: str
    blocker: str | None = None  # why running code cannot settle it


class Lead(Described, frozen=True, kw_only=True):
    """One root cause in one family of weakness. No text in it holds the value of a secret."""

    rule: str
    root_cause: Place
    trace: tuple[Place, ...]  # entry first, sink last; a check may have one step
    language: str = ""
    entry_point: EntryPoint | None = None
    sink: Sink | None = None  # flows have one, checks do not
    input: Input | None = None  # the one that reaches the sink
    other_inputs: tuple[Input, ...] = ()  # what else the handler reads
    stored: bool = False  # one request stores the input, and other code uses it later
    by_caller: bool = False  # the input is what a program gives to a package
    also_from: tuple[Place, ...] = ()  # where the other ways to this root cause start
    places: tuple[Place, ...] = ()  # further lines with the same cause
    unsure: bool = False  # the input may not be what reaches the sink, a schema may hold it, or it has no route
    harmless_alone: bool = False  # it is reported as a hardening note

    def of_a_caller(self) -> "Lead":
        attacker = "Whoever supplies the data that a program gives to this package"
        affected = "The operator and the users of that program"
        unsure = self.unsure or (self.entry_point is None and self.severity != "critical")
        return replace(self, attacker=attacker, affected=affected, unsure=unsure, by_caller=True)


class Doubt(Struct, frozen=True, kw_only=True):
    """Why code that holds no lead is still not known to be sound."""

    text: str  # it starts with a code of `formats.doubts`
    attack_class: str
    trace: tuple[Place, ...]  # the lines that it concerns


class Coverage(Struct, frozen=True, kw_only=True):
    attack_class: str
    language: str  # as in `TargetFile.language`; "*" for any text file
    rules: tuple[str, ...]


class Analysis(Struct, frozen=True, kw_only=True):
    leads: tuple[Lead, ...] = ()  # in order of root cause
    notes: tuple[Lead, ...] = ()  # what harms nobody by itself
    skipped: tuple[tuple[str, str], ...] = ()  # (path, why it was not analysed, or only in part)
    failed: tuple[str, ...] = ()  # those of them on which a worker crashed or ran out of time
    coverage: tuple[Coverage, ...] = ()
    doubts: tuple[Doubt, ...] = ()

    def rules_for(self, attack_class: str, language: str) -> tuple[str, ...]:
        """The rules that looked for this class in a file of this language. With none, nothing may be claimed."""
        return tuple(
            rule
            for each in self.coverage
            if each.attack_class == attack_class and each.language in (language, "*")
            for rule in each.rules
        )
