"""What a reader sees of each report, by way of a real parser of its format."""

import io
from html.parser import HTMLParser
from pathlib import Path

from markdown_it import MarkdownIt
from rich.console import Console

from vulnhunt.cli.summary import print_summary

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag not in ("a", "b", "code", "strong"):
            self.texts.append(" ")

    def handle_data(self, data):
        if not self.cdata_elem:
            self.texts.append(data)


def page_text(html):
    return " ".join("".join(Page(html).texts).split())


def markdown_text(markdown):
    return page_text(MARKDOWN.render(markdown))


def terminal_text(run, folder=Path("/runs/run-1"), **options):
    console = Console(file=io.StringIO(), **{"width": 100, "force_terminal": False, **options})
    print_summary(run, folder, console)
    return console.file.getvalue()
