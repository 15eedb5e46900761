"""The places where a template writes a value without escaping it."""

import posixpath
import re
from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.interface import Place
from vulnhunt.method.grouping import grouped
from vulnhunt.source.text import read_text

_COMMENTS = re.compile(r"\{#[^\n]{0,500}?#\}")
_REGIONS = re.compile(
    r"\{%-?\s*(?:(autoescape\s+(?:off|[fF]alse|None)|comment|raw\s*-?%|verbatim)|end(?:autoescape|comment|raw|verbatim))"
)
_EXPRESSION = re.compile(r"\{\{-?\s*(?P<shown>[^{}]{1,300}?)\s*-?\}\}")
_FORM_FIELD = re.compile(r"\w*form(\.\w+)?")  # a form library escapes what it renders
_TAG = re.compile(r"</\w|<(?:img|input|meta)\b|\{%-?\s*extends")
_SCRIPT = re.compile(r"<script(?![^<>]{0,300}(?:json|template|html)['\"])[^<>]{0,300}>", re.IGNORECASE)
_TEMPLATE_TAG = re.compile(r"\{\{[^{}\n]{0,300}\}\}|\{%[^%\n]{0,300}%\}|<%[^%\n]{0,300}%>")
_BROWSER_TEMPLATE = re.compile(
    r"<script[^<>]{0,300}(?:template|html)['\"](?:(?!</?script).)*+", re.DOTALL | re.IGNORECASE
)
_PLAIN_NAME = re.compile(r"[/._-](?:text|txt|plain|subject|sms|message)\.\w+$")
_VARIABLE = re.compile(r"[A-Za-z_]\w*")
_FIELD = re.compile(r"(?:\w+\()*\w+\??[.\[]")
_LOOP = re.compile(
    r"\b(?:for|each)\b[\w ,=(\"]{1,80}? (?:in|of) |#each [^{}]{1,80}\}"
    r"|(?:forEach|map)\([\w (,]{1,40}|\bset \w+ ?= ?\w+[.\[]"
)
# How code fills a template's variable with what someone outside may have written: a request's input, or a field.
_WRITTEN = (
    r"""(?:[rR]ender\w*\(|TemplateResponse\(|(?:context|ctx)(?: = \{|\[))(?s:.){0,400}?"""
    r"""\bNAME['"]?\]? ?[=:] ?\w+(?:(?:\.\w+)+\b(?![.(])|\[|\.get\()|\breq\w*\.\w+(?:\.get\(['"]|\[['"]|\.)NAME\b"""
)
_NAMED = re.compile(r"""['"/]([\w.-]{1,100})\.html?['"]""")
_NAMED_BY_CONVENTION = re.compile(r"(?:_(?:list|detail|form|delete|archive\w*)|^\d+|^index)$")


class Output(Struct, frozen=True):
    place: Place
    variable: str
    trusted: bool  # its name says that it holds markup, so it is reported only if input is seen to reach it
    stored: bool  # it is a field of a record, or an item of a list, which someone outside may have written
    in_page: bool  # its template shows signs of being HTML, and not the text of a message


def writers(output: Output) -> str:
    """A pattern for code through which someone outside may write the value."""
    return _WRITTEN.replace("NAME", output.variable)


def named_in(path: str, root: Path) -> set[str]:
    return set(_NAMED.findall(read_text(root / path)))


def unused(paths: Iterable[str], named: Container[str]) -> Iterator[str]:
    """The pages that no file names, in folders where most are named, and so are not found by a computed name."""
    stems = ((path, posixpath.basename(path).removesuffix(".html")) for path in paths if path.endswith(".html"))
    for pages in grouped((posixpath.dirname(path), (path, stem)) for path, stem in stems).values():
        left = [path for path, stem in pages if stem not in named and not _NAMED_BY_CONVENTION.search(stem)]
        yield from left if 2 * sum(stem in named for _, stem in pages) > len(pages) else ()


def line_finder(text: str) -> Callable[[int], int]:
    breaks = [found.start() for found in re.finditer("\n", text)]
    return lambda offset: bisect_left(breaks, offset) + 1


def unescaped_outputs(path: str, text: str) -> Iterator[Output]:
    rules, line_at = rulebook.family("templates"), line_finder(text)
    text = _COMMENTS.sub(lambda found: " " * len(found[0]), text)
    if not path.endswith(".ejs"):  # in a template that the browser fills, `<%-` is the tag that escapes
        text = _BROWSER_TEMPLATE.sub(lambda found: found[0].replace("<%-", "<%="), text)
    if _PLAIN_NAME.search(path) and not _TAG.search(text):
        return
    found = [each for wanted in rules.unescaped for each in rulebook.pattern(wanted).finditer(text)]
    marks = list(_REGIONS.finditer(text))
    inert = set()
    for mark, end in zip(marks, [*(each.start() for each in marks[1:]), len(text)], strict=False):
        if mark[1] and mark[1].startswith("autoescape") and _TAG.search(text):  # else it is plain text, such as mail
            found += _EXPRESSION.finditer(text, mark.end(), end)
        elif mark[1] and not mark[1].startswith("autoescape"):
            inert |= set(range(line_at(mark.start()), line_at(end) + 1))
    in_page = bool(_TAG.search(text)) or not path.endswith(".html")
    items = {name for loop in _LOOP.finditer(text) for name in _VARIABLE.findall(loop[0])} if found else set()
    for each in found:
        shown, line = each["shown"].strip(), line_at(each.start("shown"))
        variable = _VARIABLE.match(shown) if not _FORM_FIELD.fullmatch(shown) else None
        if (
            variable
            and line not in inert
            and not re.search(r"\|\s*(e|escape\w*|force_?escape|tojson|urlencode)\b", shown)
        ):
            place = Place(path, line, f"The template writes {variable[0]} without escaping it.")
            trusted = bool(rulebook.pattern(rules.trusted_output).search(shown))
            yield Output(place, variable[0], trusted, variable[0] in items or bool(_FIELD.match(shown)), in_page)


def scripts(text: str) -> str:
    """A page's own scripts, each on the lines that it had, with the template's tags taken out."""
    pieces, end, folded = [], 0, text.lower() if text.isascii() else text
    while (opening := _SCRIPT.search(text, end)) and (closing := folded.find("</script", opening.end())) >= 0:
        pieces += ["\n" * text.count("\n", end, opening.end()), text[opening.end() : closing], ";"]
        end = closing
    script = _TEMPLATE_TAG.sub(lambda tag: "" if tag[0].startswith("{%") else "_", "".join(pieces))
    return script if script.strip("\n; ") else ""


class Outputs:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self._by_variable: dict[tuple[str, str], list[Output]] = {}
        for each in outputs:
            self._by_variable.setdefault((_bare(each.place.file), each.variable), []).append(each)

    def showing(self, template: str, variable: str, *, near: str) -> list[Output]:
        """Where the template of this name writes a variable. Of namesakes, it is the one nearest to the handler."""
        wanted = "/" + posixpath.splitext(template)[0].lstrip("./")
        found = [
            each
            for each in self._by_variable.get((_bare(template), variable), ())
            if f"/{posixpath.splitext(each.place.file)[0]}".endswith(wanted)
        ]
        shared = [len(posixpath.commonpath([each.place.file, near])) for each in found]
        return [each for each, length in zip(found, shared, strict=True) if length == max(shared)]


def _bare(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]
