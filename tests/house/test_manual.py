"""The manual's links, anchors and cited source paths lead somewhere."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = ("actors", "bench", "examples", "sandbox", "systemd", "tests", "vulnhunt", ".ci")
# With nothing after the folder, as in `tests/`, the manual speaks of a target's folder or the state folder's.
SOURCE_PATH = re.compile(rf"(?<![\w/.$-])(?:{'|'.join(map(re.escape, SOURCE_FOLDERS))})/[\w*][\w./*-]*")
MODULE = re.compile(r"(?:python -m |^)((?:bench|tests|vulnhunt)(?:\.[a-z][a-z_]*)+)")
NOT_MODULES = (".service", ".sock", ".db")


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    headings = (found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each as a file and an anchor, without those to other sites."""
    for token in inline(page):
        if (address := token.attrs.get("href") or token.attrs.get("src")) and not (parts := urlsplit(address)).scheme:
            yield (page.parent / unquote(parts.path)).resolve() if parts.path else page, parts.fragment


def faults(page):
    for file, anchor in links(page):
        if not file.exists() or (anchor and anchor not in anchors(file)):
            yield f"{file.name}#{anchor}"
    for token in (*tokens(page), *inline(page)):
        if token.type in ("fence", "code_inline"):
            yield from (path for path in SOURCE_PATH.findall(token.content) if not any(ROOT.glob(path)))
            for module in MODULE.findall(token.content):
                path = ROOT / module.replace(".", "/")
                if not (module.endswith(NOT_MODULES) or path.is_dir() or path.with_suffix(".py").exists()):
                    yield module


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_all_that_a_page_points_to_exists(page):
    assert list(faults(page)) == []


def test_each_kind_of_fault_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `[top]`\n\n[a](#the-top) [b](#end) ![c](gone.png) `vulnhunt/cli/` `vulnhunt/gone.py`\n\n"
        "```sh\npython -m bench.fleet\npython -m bench.gone\n```\n"
    )
    assert set(faults(page)) == {"page.md#end", "gone.png#", "vulnhunt/gone.py", "bench.gone"}


def test_the_readme_links_to_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == {README}


def test_the_pages_that_source_files_name_exist():
    files = (
        file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in (".py", ".toml")
    )
    named = {name for file in files for name in re.findall(r"\bdocs/[a-z-]+\.md", file.read_text(errors="replace"))}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()
