"""What a fixer and a challenger submit, and the rules by which a patch is refused."""

import keyword
import re
from collections.abc import Iterator, Sequence, Set
from typing import Annotated

import msgspec
from msgspec import Meta

from sandbox.interface import File, Receipt
from vulnhunt.formats.project import Tests
from vulnhunt.formats.records import Closed
from vulnhunt.method.contract.schemas import Line, Prose
from vulnhunt.method.target.patterns import Pattern
from vulnhunt.method.target.survey import TargetFile

ATTACKS_MIN = USES_MIN = 2

Text = Annotated[str, Meta(max_length=20_000)]

# These choose the tests that run, or the packages that they run with.
_STEERING = re.compile(
    r"conftest\.py|(site|user)customize\.py|\.?pytest\.(ini|toml)|tox\.(ini|toml)|noxfile\.py|setup\.(cfg|py)"
    r"|pyproject\.toml|.*requirements.*\.(txt|in)|pipfile|package(-lock)?\.json|.*\.lock|go\.(mod|sum)|makefile"
    r"|(jest|vitest|karma|ava)\.conf.*|\.mocharc.*|\.rspec|phpunit\.xml.*|\.git.*",
    re.IGNORECASE,
)
_STRING = re.compile(r"""(?<![fF])("[^"]*"|'[^']*')|#.*|//.*""")
_CONSTANTS = frozenset({*keyword.kwlist, "null", "nil", "undefined", "true", "false", "b"})


class Edit(Closed, frozen=True):
    path: Line
    old: Annotated[Text, Meta(min_length=1, description="Text that the file holds exactly once, without line numbers.")]
    new: Text


class Proposal(Closed, frozen=True):
    summary: Annotated[Prose, Meta(description="What changes and why, in a few sentences for a commit message.")]
    edits: Annotated[tuple[Edit, ...], Meta(max_length=30)]


class Harness(Closed, frozen=True, kw_only=True):
    """Only if the finding's own reproduction cannot carry your inputs."""

    files: Annotated[tuple[File, ...], Meta(max_length=10)] = ()
    command: Prose
    benign_input: Text
    ran_text: Line
    failure_text: Line
    writable_copy: bool = False


class Use(Closed, frozen=True):
    input: Text
    shows: Annotated[Line, Meta(description="A short text that the output holds when the feature works on this input.")]


class Inputs(Closed, frozen=True):
    inputs: Annotated[tuple[Text, ...], Meta(min_length=1, max_length=8)]
    harness: Harness | None = None


class Challenge(Closed, frozen=True):
    assessment: Annotated[Prose, Meta(description="What you tried, and any doubt that you could not prove.")]
    attacks: Annotated[tuple[Text, ...], Meta(max_length=8)]
    uses: Annotated[tuple[Use, ...], Meta(max_length=6)]
    harness: Harness | None = None


def off_limits(file: TargetFile, tests: Tests | None, project_paths: Set[str]) -> str:
    """Why no patch may change this file. Empty if one may."""
    if file.path in project_paths:
        return "it is the project file"
    named = {word.removeprefix("./") for word in re.findall(r"[\w./-]+", tests.command)} if tests else ()
    if (
        file.purpose == "test"
        or file.path in named
        or (tests and any(Pattern(p).matches(file.path) for p in tests.files))
    ):
        return "it is part of the tests"
    return "it steers the tests or the dependencies" if _STEERING.fullmatch(file.path.rpartition("/")[2]) else ""


def became_constant(old: str, new: Sequence[str]) -> bool:
    """Whether a line that called something gave way to lines that name nothing, such as `return []`."""
    names = re.findall(r"[^\W\d]\w*", _STRING.sub("", "\n".join(new)))
    return bool(new and re.search(r"\w\(", old)) and _CONSTANTS.issuperset(names)


def is_unrun(receipt: Receipt) -> bool:
    return receipt.trace is not None and receipt.trace.seen in ("not_run", "only_loaded")


def passes(tests: Receipt) -> bool:
    return tests.ending == "exited" and tests.exit_status == 0 and tests.ran_text_seen


def plain(given: str) -> str:
    """An input without the layout by which two spellings of it differ."""
    try:
        return msgspec.json.encode(msgspec.json.decode(given), order="sorted").decode()
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return given.strip()


def flaws_of_use(use: Use, before: Receipt) -> str:
    """Why this use, as it went on the original source, is no measure for a patch."""
    if before.failure_text_seen:
        return "it makes the boundary fail, so it is an attack"
    if before.ending != "exited" or not use.shows.strip() or use.shows not in before.output:
        return f"on the original source, its output does not hold {use.shows!r}"
    return ""


def tell_apart(uses: Sequence[Use], before: Sequence[Receipt]) -> bool:
    """Whether neither one fixed answer nor an echo of the input could satisfy them all."""
    return any(use.shows not in use.input and any(use.shows not in each.output for each in before) for use in uses)


def regressions(uses: Sequence[Use], before: Sequence[Receipt], after: Sequence[Receipt]) -> Iterator[str]:
    """Each use's text must be in just those outputs that held it before the patch."""
    for use, then, now in zip(uses, before, after, strict=True):
        if now.ending != "exited" or now.exit_status not in (0, then.exit_status):
            yield f"The ordinary input {use.input!r} no longer runs to its end."
        for text in (each.shows for each in uses if (each.shows in then.output) != (each.shows in now.output)):
            change = "no longer" if text in then.output else "now also"
            yield f"The ordinary input {use.input!r} {change} shows {text!r}."
