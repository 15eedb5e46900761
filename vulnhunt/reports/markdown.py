"""The Markdown reports. Every value in a template is escaped, unless a filter here has made it `Markdown`."""

import functools
import re
from collections.abc import Sequence

import jinja2

from vulnhunt.formats.layout import MARKDOWN
from vulnhunt.formats.run import Run
from vulnhunt.formats.terms import one_line, some, visible
from vulnhunt.reports import wording
from vulnhunt.reports.digest import Digest
from vulnhunt.reports.entries import Passage
from vulnhunt.reports.templating import environment

# Only what could start markup is escaped, because these files are also read as plain text.
_INLINE = re.compile(r"[\\`*\[\]<|~]|\$(?!\d)|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])|#$")
_LINE_START = re.compile(r"^(?:\d+(?=[.)](?: |$))|(?=[#>+=-]))")
_ADDRESS = re.compile(r"://|www\.|@", re.IGNORECASE)
_TICKS = re.compile("`+")
_BLANK_LINE = re.compile(r"\n\s*\n")


class Markdown(str):
    """Text that is already safe to write."""


def render_markdown(run: Run) -> dict[str, str]:
    report = Digest(run)
    return {
        name: _environment().get_template(f"{name}.jinja").render(report=report, run=run).rstrip() + "\n"
        for name in MARKDOWN
    }


def text(value: object) -> Markdown:
    """One line that shows as it is written, wherever it stands: in a heading, a list or a table's cell."""
    if isinstance(value, Markdown):
        return value
    line = one_line(str(value))
    if _ADDRESS.search(line):
        # No escape stops every viewer from linking a bare address or a mention. A code span does.
        line = " ".join(code(word) if _ADDRESS.search(word) else _escape(word) for word in line.split(" "))
    else:
        line = _escape(line)
    return Markdown(_LINE_START.sub(r"\g<0>\\", line, count=1))


def code(value: str) -> Markdown:
    # A bar ends a table's cell even inside a code span, so it stands between two.
    return Markdown("\\|".join(_span(part) if part else "" for part in visible(value).split("|")))


def codes(values: Sequence[str], most: int) -> Markdown:
    return Markdown(some([*map(code, values[:most]), *values[most:]], most))


def paragraphs(value: str) -> Markdown:
    blocks = (block.split("\n") for block in _BLANK_LINE.split(value.strip()))
    return Markdown("\n\n".join("  \n".join(map(text, lines)) for lines in blocks))


def block(value: str) -> Markdown:
    """A fenced block. It must start a line, outside any list."""
    fence = _fence(value, 3)
    content = wording.many_lines(value).removesuffix("\n")
    return Markdown(f"{fence}text\n{content}\n{fence}")


def listing(passage: Passage) -> Markdown:
    width = len(str(passage.lines[-1].number))
    lines = (
        f"{'>' if line.notes else ' '} {line.number:>{width}}  {line.text or ''}".rstrip() for line in passage.lines
    )
    return block("\n".join(lines))


def sections(architecture: str) -> Markdown:
    # Splitting on a group puts the headings at the odd places.
    parts = re.split(r"^## (.*)$", architecture, flags=re.MULTILINE)
    shown = (f"## {text(part)}" if place % 2 else paragraphs(part) for place, part in enumerate(parts) if part.strip())
    return Markdown("\n\n".join(shown))


def _escape(line: str) -> str:
    return _INLINE.sub(r"\\\g<0>", line)


def _fence(content: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in _TICKS.findall(content))])


def _span(content: str) -> str:
    fence = _fence(content, 1)
    pad = " " if content.strip() and (content[0] in "` " or content[-1] in "` ") else ""
    return f"{fence}{pad}{content}{pad}{fence}"


@functools.cache
def _environment() -> jinja2.Environment:
    markdown = environment(autoescape=False, finalize=text)
    markdown.filters.update({each.__name__: each for each in (code, codes, paragraphs, block, listing, sections)})
    markdown.filters["markdown"] = Markdown
    return markdown
