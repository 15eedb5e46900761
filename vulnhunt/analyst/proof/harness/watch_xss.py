# mypy: ignore-errors
"""Fails if the answer is a page in which the input became an element with a script. No browser runs it."""

import re
from html.parser import HTMLParser

TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)


class Page(HTMLParser):
    CDATA_CONTENT_ELEMENTS = ("script", "style", "textarea", "title", "xmp", "iframe", "noscript", "noembed")

    def __init__(self, text):
        super().__init__()
        self.before = []  # for each injected element, the page up to it
        self.lines = text.split("\n")
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        if tag == "img" and ("onerror", "vulnhunt()") in attributes:
            line, column = self.getpos()
            self.before.append("".join(self.lines[: line - 1]) + self.lines[line - 1][:column])


def watch(case, observer):
    def effect(response):
        if not response or response.status // 100 == 3 or not runs_scripts(response):
            return None
        places = Page(response.text).before
        if observer.anywhere:
            from_sink = True
        elif case["sink_is_code"]:
            from_sink = any("onerror=vulnhunt" in text for text in observer.handed)
        else:
            with open(case["sink"]["file"], errors="replace") as file:
                template = file.read()
            from_sink = any(is_in_slot(before, template, case["sink"]) for before in places)
        return "the page holds the input as an element: <img onerror=vulnhunt()>" if places and from_sink else None

    return effect


def runs_scripts(response):
    policy = response.getheader("Content-Security-Policy", "")
    rules = dict(each.strip().partition(" ")[::2] for each in policy.split(";"))
    scripts = rules.get("script-src-attr", rules.get("script-src", rules.get("default-src", "'unsafe-inline'")))
    return (
        response.getheader("Content-Type", "").lower().startswith("text/html")
        and "attachment" not in response.getheader("Content-Disposition", "")
        and "'unsafe-inline'" in scripts
        and not re.search("'(nonce-|sha|strict-dynamic)", scripts)
        and "allow-scripts" in rules.get("sandbox", "allow-scripts")
    )


def is_in_slot(before, template, sink):
    """Whether the page has come to an expression on the sink's lines, judging by the fixed text on both sides."""
    page = "".join(before.split())
    texts = ["".join(text.split()) for text in TAG.split(template)]
    for index, tag in enumerate(TAG.finditer(template)):
        if tag[0].startswith("{{") and sink["first"] <= template.count("\n", 0, tag.start()) + 1 <= sink["last"]:
            opening, closing = texts[index][-60:], texts[index + 1][:60]
            if opening and opening in page and not (closing and closing in page.rpartition(opening)[2]):
                return True
    return False
