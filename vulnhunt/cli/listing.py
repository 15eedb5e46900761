"""What the commands that list the index share: pages, their flags, tables and CSV."""

import csv
import io
import os
import re
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, TypeAlias, TypeVar

import msgspec
import typer
from msgspec.structs import replace
from rich.text import Text

from vulnhunt.cli.console import err, inert, out, print_json, write_bytes
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.method.index.queries import PAGE_MAX, Page, Paged
from vulnhunt.method.index.rows import Overview
from vulnhunt.reports.wording import count

T = TypeVar("T")
Query = TypeVar("Query", bound=Paged)

Named: TypeAlias = Annotated[
    str | None, typer.Option("--repo", metavar="NAME", help="Its identity, the last part of that, or its folder.")
]
Limit: TypeAlias = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="The most to list. Default: 50, or all as JSON or CSV.")
]
After: TypeAlias = Annotated[str | None, typer.Option(metavar="PLACE", help="Go on where an earlier page ended.")]
Csv: TypeAlias = Annotated[bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")]

_ROWS = 50
# Where a semicolon is the separator, a spreadsheet starts a new cell after one, even within quotes.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*+[-=+@\uff0d\uff1d\uff0b\uff20])""")


def query_of(kind: type[Query], repo: str | None, **flags: object) -> Query:
    """A flag that may be repeated also takes commas."""
    is_folder = repo and (repo.startswith((".", "/")) or repo.endswith("/")) and os.path.isdir(repo)
    given = {
        name: [part.strip() for each in value for part in each.split(",")] if isinstance(value, list) else value
        for name, value in (flags | {"repo": os.path.realpath(repo) if repo and is_folder else repo}).items()
        if value is not None
    }
    for name, value in given.items():
        try:
            msgspec.convert({name: value}, kind, strict=False)
        except (msgspec.ValidationError, UnicodeError) as error:
            problem = str(error).partition(" - at `")[0][:300].replace("RFC3339 encoded ", "").replace("enum ", "")
            raise InputError(
                f"--{name.partition('_')[0]} is not valid: {problem}. --help says what it takes."
            ) from None
    return msgspec.convert(given, kind, strict=False)


class Listing:
    def __init__(self, limit: int | None, json: bool, as_csv: bool) -> None:
        if json and as_csv:
            raise InputError("Choose one of --json and --csv.")
        self._json, self._csv = json, as_csv
        self._limit = limit or (sys.maxsize if json or as_csv else _ROWS)
        self.is_table = not (json or as_csv)
        self.notes = out if self.is_table else err

    async def pages(self, ask: Callable[[Query], Awaitable[Page[T]]], query: Query) -> Page[T]:
        items: list[T] = []
        while True:
            page = await ask(replace(query, limit=min(self._limit - len(items), PAGE_MAX)))
            items += page.items
            if page.next is None or len(items) >= self._limit:
                return Page(tuple(items), page.next)
            query = replace(query, after=page.next)

    def show(
        self,
        page: Page[T],
        cells: Callable[[T], Mapping[str, str | Text]],
        columns: Mapping[str, Callable[[T], object]],
        nothing: str,
    ) -> None:
        """`cells` are those of the table, and `columns` those of the CSV."""
        if self._json:
            print_json(page.items)
        elif self._csv:
            _print_csv([list(columns), *([read(each) for read in columns.values()] for each in page.items)])
        elif page.items:
            _print_table(list(map(cells, page.items)))
        else:
            out.print(nothing)
        if page.next:
            self.notes.print(f"There are more. Raise --limit, or add: --after {visible(shlex.quote(page.next))}")


def _print_csv(rows: Iterable[Sequence[object]]) -> None:
    def safe(cell: object) -> object:
        return _FORMULA.sub("'", inert(visible(cell))) if isinstance(cell, str) else cell

    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(map(safe, row) for row in rows)
    write_bytes(sys.stdout, text.getvalue().encode())


def _print_table(given: Sequence[Mapping[str, str | Text]]) -> None:
    """In a terminal that is too narrow, the widest columns become lines of their own. Nothing is cut short."""
    rows = [
        {head: Text(visible(cell)) if isinstance(cell, str) else cell for head, cell in row.items()} for row in given
    ]
    first, *_, last = heads = list(rows[0])
    widths = {head: max(len(head), *(row[head].cell_len for row in rows)) for head in heads}
    while out.is_terminal and len(widths) > 1 and sum(widths.values()) + 2 * (len(widths) - 1) > out.width:
        del widths[max(widths, key=widths.__getitem__)]

    def print_line(cells: Mapping[str, Text]) -> None:
        line = Text("  ").join(cells[head] + " " * (width - cells[head].cell_len) for head, width in widths.items())
        line.rstrip()
        out.print(line)

    print_line({head: Text(head, "bold") for head in widths})
    for row in rows:
        if first not in widths:
            out.print(row[first], style="bold")
        print_line(row)
        for head in (each for each in heads[1:] if each not in widths):
            out.print(Text.assemble("  ", "" if head == last else f"{head}: ", row[head]))


def short(repo: str) -> str:
    return repo.rstrip("/").rpartition("/")[2] or repo


def limits(overview: Overview) -> Iterator[Text]:
    """Few findings mean little where little was audited."""
    if not overview.repos and not overview.runs_not_indexed:
        yield Text("Nothing has been audited. Start with `vulnhunt audit PATH`.", "red")
    if overview.runs_not_indexed:
        yield Text(f"This is not all. Still to be read: {count(overview.runs_not_indexed, 'run')}.", "red")
    if overview.runs_unreadable:
        yield Text(f"This is not all. Gone or damaged: {count(overview.runs_unreadable, 'run folder')}.", "red")
    gaps = {
        "with no whole audit": overview.never_audited,
        f"with none in {overview.stale_days} days": overview.stale,
        "with application code that nobody examined": overview.with_gaps,
    }
    if said := ", ".join(f"{number:,} {what}" for what, number in gaps.items() if number):
        repos = count(overview.repos, "repository", "repositories")
        yield Text(f"Not everything was looked at. Of {repos}: {said}.", "yellow")
