"""The packaged rule files, and the shapes that they must have. docs/analyst.md explains each key."""

import functools
import re
import tomllib
from collections.abc import Iterable
from importlib.resources import files
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct, field

from vulnhunt.analyst.interface import Coverage, Described, Lead, Place
from vulnhunt.method.target import classes

Meaning = TypeVar("Meaning")
FAMILIES = ("python", "javascript", "templates")
TRACE_STEPS_MAX = 20
GRAVEST = frozenset({"sql", "command", "code", "template", "deserialisation"})  # their sinks are the dangerous calls
SECRETS_RULE = "secret-in-source"


class _Closed(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Weakness(Described, frozen=True, kw_only=True, forbid_unknown_fields=True):
    attack_class: str = field(name="class")  # without its file's name
    kind: str = ""  # the kind of sink, if not the weakness's own name
    assembled: bool = False  # the root cause is where the text is put together, not where it is used
    note_behind: str = ""  # behind a guard of this name it harms nobody, and is a hardening note
    once: bool = False  # a habit: a check reports all its places in one file as one lead
    ruled_out_with: str = ""  # another weakness, whose checks and escapes stop this one too
    safe_after: str = ""  # input is harmless after literal text that matches

    def lead(self, rule: str, root_cause: Place, trace: tuple[Place, ...] = (), **details: Any) -> Lead:
        texts = {name: getattr(self, name) for name in Described.__struct_fields__}
        texts["attack_class"] = self.class_id
        trace = (*trace[:-1][: TRACE_STEPS_MAX - 1], *trace[-1:]) or (root_cause,)
        guards = entry.guards if self.note_behind and (entry := details.get("entry_point")) else ()
        if any(re.fullmatch(self.note_behind, each) for each in guards):
            details["harmless_alone"] = True
        return Lead(rule=rule, root_cause=root_cause, trace=trace, **texts, **details)

    @property
    def class_id(self) -> str:
        return f"{classes.ORDINARY}#{self.attack_class}"


class Rule(_Closed, frozen=True, kw_only=True):
    id: str
    weakness: str
    unsafe: str  # a case that it must report
    safe: str  # a look-alike that it must not
    served: bool = False  # only in a target that serves requests: elsewhere nobody else is known to be harmed
    published: bool = False  # only in a package that others install, whose callers may give it anything
    unless_anywhere: str = ""  # a control that, seen in any file, silences the rule


class SinkRule(_Closed, frozen=True, kw_only=True):
    calls: tuple[str, ...]
    arguments: tuple[int | str, ...] = (0,)
    part: int | str | None = None
    when: dict[str, str] = {}
    unless: dict[str, str] = {}
    channels: tuple[str, ...] = ()
    named: str = ""
    assembled: bool = False
    markup: bool = False
    whole: bool = False
    text: bool = False
    leading: bool = False
    valued: str = "-[bCdfHimo]|--(?:branch|message|output|header|data|url|file)"
    response: bool = False
    unless_source: str = ""
    caller: Literal["", "anywhere", "in text", "in folder"] = ""
    pattern: int | str | None = None


class FlowRule(Rule, frozen=True, kw_only=True):
    sinks: tuple[SinkRule, ...]


class CheckRule(Rule, frozen=True, kw_only=True):
    says: str
    words: tuple[str, ...]  # a file is passed over unless its lower-cased text holds one
    needs: tuple[str, ...] = ()  # with no `match`, the first is itself what is reported
    lacks: str = ""
    unless_path: str = ""
    match: dict[str, Any] | None = None  # an ast-grep rule
    note_if: str = ""  # on a line that matches, what it finds harms nobody by itself
    finder: str = ""  # in its place, a function of `finders`


class RouteRule(Rule, frozen=True, kw_only=True):
    says: str
    has: tuple[str, ...] = ()
    lacks: str = ""
    frameworks: tuple[str, ...] = ()
    siblings_guarded: bool = False
    guarded: bool | None = None


class Family(_Closed, frozen=True, kw_only=True):
    languages: tuple[str, ...]
    input_words: tuple[str, ...] = ()
    danger_words: tuple[str, ...] = ()
    caller_words: tuple[str, ...] = ()
    markup_words: tuple[str, ...] = ()
    serves: str = ""
    handlers: str = ""
    before_handlers: tuple[str, ...] = ()
    html_frameworks: tuple[str, ...] = ()
    binding_frameworks: tuple[str, ...] = ()
    hooks: dict[str, str] = {}
    parameters: dict[str, str] = {}
    declarations: dict[str, str] = {}
    aliases: dict[str, tuple[str, ...]] = {}
    sources: dict[str, tuple[str, ...]] = {}
    caller_sources: dict[str, tuple[str, ...]] = {}
    roles: dict[str, tuple[str, ...]] = {}
    sanitisers: dict[str, tuple[str, ...]] = {}
    guards: dict[str, tuple[str, ...]] = {}
    unescaped: tuple[str, ...] = ()
    trusted_output: str = ""
    harmless_filters: str = ""
    contexts: dict[str, tuple[str, ...]] = {}
    flow: tuple[FlowRule, ...] = ()
    check: tuple[CheckRule, ...] = ()
    route: tuple[RouteRule, ...] = ()
    output: tuple[Rule, ...] = ()

    @property
    def rules(self) -> tuple[Rule, ...]:
        return (*self.flow, *self.check, *self.route, *self.output)


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads((files(__package__) / "rules" / f"{name}.toml").read_text(encoding="utf-8"))


@functools.cache
def weaknesses() -> dict[str, Weakness]:
    return msgspec.convert(_read("weaknesses"), dict[str, Weakness])


@functools.cache
def family(name: str) -> Family:
    parts = (name,) if name == "templates" else (f"{name}-flows", f"{name}-checks")
    return msgspec.convert({key: value for part in parts for key, value in _read(part).items()}, Family)


def family_of(language: str) -> str:
    return next((name for name in FAMILIES if language in family(name).languages), "")


def coverage() -> tuple[Coverage, ...]:
    rules = {(weaknesses()["secret"].class_id, "*"): [SECRETS_RULE]}
    for each in map(family, FAMILIES):
        for language in each.languages:
            for rule in each.rules:
                rules.setdefault((weaknesses()[rule.weakness].class_id, language), []).append(rule.id)
    return tuple(Coverage(attack_class=key[0], language=key[1], rules=tuple(ids)) for key, ids in sorted(rules.items()))


@functools.cache
def pattern(expression: str) -> re.Pattern[str]:
    return re.compile(spelt_out(expression), re.MULTILINE)


def spelt_out(expression: str) -> str:
    """With each `@name` of patterns.toml replaced."""
    return re.sub(r"@([a-z]+)", lambda found: _shared().get(found[1], found[0]), expression)


@functools.cache
def _shared() -> dict[str, str]:
    return _read("patterns")


def expand(glob: str) -> list[str]:
    """`a.{b,c}` as `a.b` and `a.c`."""
    if not (found := re.search(r"\{([^{}]*)\}", glob)):
        return [glob]
    return [each for part in found[1].split(",") for each in expand(glob[: found.start()] + part + glob[found.end() :])]


class Names(Generic[Meaning]):
    """Looks up dotted names in a table of globs. Only `*` and braces are special; the last part's `*` takes no dot."""

    def __init__(self, table: Iterable[tuple[Meaning, Iterable[str]]]) -> None:
        self._globs: dict[str, list[tuple[str, Meaning]]] = {}
        for meaning, globs in table:
            for glob in (each for written in globs for each in expand(written)):
                start, dot, ending = glob.rpartition(".")
                self._globs.setdefault(ending, []).append((start + dot or ("*" if ending[0] == "*" else ""), meaning))
        self._open_endings = [ending for ending in self._globs if "*" in ending]
        self._any_open_ending = re.compile("|".join(_glob(each).pattern for each in self._open_endings))
        self._endings = functools.lru_cache(50_000)(self._matching_endings)
        self.find = functools.lru_cache(50_000)(self._find)

    def _matching_endings(self, ending: str) -> list[tuple[str, Meaning]]:
        is_open = self._any_open_ending.fullmatch(ending)
        keys = [ending, *(each for each in (self._open_endings if is_open else ()) if _glob(each).fullmatch(ending))]
        return [each for key in keys for each in self._globs.get(key, ())]

    def _find(self, name: str) -> tuple[Meaning, ...]:
        start, dot, ending = name.rpartition(".")
        globs = self._endings(ending)
        return tuple([meaning for glob, meaning in globs if _glob(glob).fullmatch(start + dot)]) if globs else ()


@functools.cache
def _glob(glob: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, glob.split("*"))))
