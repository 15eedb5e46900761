"""Templates as files: their scripts, what they include, and the code that names and fills them."""

import posixpath
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from vulnhunt.analyst.outputs import Output
from vulnhunt.method.grouping import grouped
from vulnhunt.source.text import read_text

EVERY_PAGE = "<every page>"
_INCLUDED = re.compile(r"""(?:\{%-?\s*(?:include|extends)\s+|<%-\s*include\(\s*)['"]([\w./-]{1,200})['"]""")
_SCRIPT = re.compile(r"<script(?![^<>]{0,300}(?:json|template|html)['\"])[^<>]{0,300}>", re.IGNORECASE)
_TEMPLATE_TAG = re.compile(r"\{\{[^{}\n]{0,300}\}\}|\{%[^%\n]{0,300}%\}|<%[^%\n]{0,300}%>")
# How code fills a template's variable with what someone outside may have written: a request's input, or a field.
_WRITTEN = (
    r"""(?:[rR]ender\w*\(|TemplateResponse\(|(?:context|ctx)(?: = \{|\[))(?s:.){0,400}?"""
    r"""\bNAME['"]?\]? ?[=:] ?\w+(?:(?:\.\w+)+\b(?![.(])|\[|\.get\()|\breq\w*\.\w+(?:\.get\(['"]|\[['"]|\.)NAME\b"""
)
_NAMED = re.compile(r"""['"/]([\w.-]{1,100})\.html?['"]""")
_NAMED_BY_CONVENTION = re.compile(r"(?:_(?:list|detail|form|delete|archive\w*)|^\d+|^index)$")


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


def scripts(text: str) -> str:
    """A page's own scripts, each on the lines that it had, with the template's tags taken out."""
    pieces, end, folded = [], 0, text.lower() if text.isascii() else text
    while (opening := _SCRIPT.search(text, end)) and (closing := folded.find("</script", opening.end())) >= 0:
        pieces += ["\n" * text.count("\n", end, opening.end()), text[opening.end() : closing], ";"]
        end = closing
    script = _TEMPLATE_TAG.sub(lambda tag: "" if tag[0].startswith("{%") else "_", "".join(pieces))
    return script if script.strip("\n; ") else ""


def included(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_INCLUDED.findall(text)))


class Pages:
    def __init__(self, outputs: Sequence[Output], includes: Mapping[str, Sequence[str]]) -> None:
        self.outputs, self._includes = outputs, includes
        self._by_variable = grouped(((each.place.file, name), each) for each in outputs for name in each.variables)
        paths = dict.fromkeys((*(each.place.file for each in outputs), *includes))
        self._by_name = grouped((_bare(path), path) for path in paths)

    def showing(self, template: str, variable: str, *, near: str) -> list[Output]:
        """Where the template of this name, or one that it includes or extends, writes a variable."""
        if template == EVERY_PAGE:
            return [each for each in self.outputs if variable in each.variables]
        paths = self._named(template, near)
        for path in paths:  # which grows
            inner = (each for name in self._includes.get(path, ()) for each in self._named(name, path))
            paths += [each for each in dict.fromkeys(inner) if each not in paths]
        return [each for path in paths for each in self._by_variable.get((path, variable), ())]

    def _named(self, template: str, near: str) -> list[str]:
        """Of namesakes, it is the one at the top of a folder of templates, or else nearest to the naming file."""
        wanted = "/" + posixpath.splitext(template)[0].lstrip("./")
        paths = self._by_name.get(_bare(template), ())
        found = [each for each in paths if f"/{posixpath.splitext(each)[0]}".endswith(wanted)]
        is_relative = template.startswith(".") or near.endswith(".ejs")
        rooted = [each for each in found if f"/{posixpath.splitext(each)[0]}".endswith("/templates" + wanted)]
        found = found if is_relative else rooted or found
        shared = [len(posixpath.commonpath([each, near])) for each in found]
        return [each for each, length in zip(found, shared, strict=True) if length == max(shared)]


def _bare(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]
