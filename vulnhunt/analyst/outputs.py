"""The places where a template writes a value that could do harm there, or hands one to a filter."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

from msgspec import Struct

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.interface import Place

ITEMS = ("all", "items", "values")  # a loop through such a member is taken for a loop through its owner
_READS_MAX = 8
_BEFORE_CHARS = 200  # how far back the place of a value in its tag is looked for
_COMMENTS = re.compile(r"\{#[^\n]{0,500}?#\}")
_REGIONS = re.compile(
    r"\{%-?\s*(?:(autoescape\s+(?:off|[fF]alse|None)|comment|raw\s*-?%|verbatim)|end(?:autoescape|comment|raw|verbatim))"
)
_EXPRESSION = re.compile(r"\{\{-?\s*(?P<shown>[^{}]{1,300}?)\s*-?\}\}")
_ESCAPED = re.compile(r"(?:\{\{-?|<%=)\s*(?P<shown>[^{}%]{1,300}?)\s*(?:-?\}\}|%>)")
_OWN_TAG = re.compile(
    r"\{%-?\s*(?!(?:if|elif|for|with|set|url|static|load|block\w*|include|extends|end\w+|trans\w*|macro|raw)\b)"
    r"(?P<tag>\w+) (?P<shown>[^{}%]{1,300})%\}"
)
_FORM_FIELD = re.compile(r"\w*form(\.\w+)?")  # a form library escapes what it renders
_TAG = re.compile(r"</\w|<(?:img|input|meta)\b|\{%-?\s*extends")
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
_CHAIN = r"[A-Za-z_$][\w$]*(?:\??\.\w+)*"
_KEYS = re.compile(r"""(?:\[|\.get\()['"](\w+)['"][\])]?""")
_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")
_READ = re.compile(rf"(?<![\w.$])(?!(?:if|else|or|and|not|in|is|as)\b)({_CHAIN})(\(?)(?![\w$=])")
_FILTER = re.compile(r"(?<!\|)\|\s*(\w+)")
_BINDINGS = [
    re.compile(each)
    for each in (
        rf"\bfor\b\W{{1,4}}(?:const |let |var )?(?P<names>\w[\w ,]{{0,80}}?)\)? (?:in|of) (?P<value>{_CHAIN})",
        rf"\{{%-?\s*(?:set|with)\s+(?P<names>\w+) ?= ?(?P<value>{_CHAIN})",
        rf"\{{%-?\s*with\s+(?P<value>{_CHAIN}) as (?P<names>\w+)",
        rf"(?<![\w.$])(?P<value>{_CHAIN})\.(?:forEach|map)\((?:function ?)?\(?(?P<names>\w+)",
    )
]

Chain = tuple[str, ...]  # a variable, and the members that are taken from it


class Output(Struct, frozen=True):
    place: Place
    weakness: str  # what input causes there; nothing where it is escaped, and only a filter can do harm
    escaped: bool
    reads: tuple[Chain, ...]  # a loop's variable is read both by its own name and as what the loop goes through
    filters: tuple[str, ...]  # in the order that they apply
    trusted: bool  # it is reported only if input is seen to reach it, as where its name says that it holds markup
    stored: bool  # it is a field of a record, or an item of a list, which someone outside may have written
    in_page: bool  # its template shows signs of being HTML, and not the text of a message
    variable: str  # the first word of what is written

    @property
    def variables(self) -> set[str]:
        return {each[0] for each in self.reads}


def line_finder(text: str) -> Callable[[int], int]:
    breaks = [found.start() for found in re.finditer("\n", text)]
    return lambda offset: bisect_left(breaks, offset) + 1


def outputs_in(path: str, text: str) -> Iterator[Output]:
    rules, line_at = rulebook.family("templates"), line_finder(text)
    text = _COMMENTS.sub(lambda found: " " * len(found[0]), text).replace('"{}"', '"  "')
    if not path.endswith(".ejs"):  # in a template that the browser fills, `<%-` is the tag that escapes
        text = _BROWSER_TEMPLATE.sub(lambda found: found[0].replace("<%-", "<%="), text)
    has_tags = bool(_TAG.search(text))
    if _PLAIN_NAME.search(path) and not has_tags:
        return
    raw = [each for wanted in rules.unescaped for each in rulebook.pattern(wanted).finditer(text)]
    marks, inert = list(_REGIONS.finditer(text)), set[int]()
    for mark, end in zip(marks, [*(each.start() for each in marks[1:]), len(text)], strict=False):
        if mark[1] and mark[1].startswith("autoescape") and has_tags:  # else it is plain text, such as mail
            raw += _EXPRESSION.finditer(text, mark.end(), end)
        elif mark[1] and not mark[1].startswith("autoescape"):
            inert |= set(range(line_at(mark.start()), line_at(end) + 1))
    in_page, starts = has_tags or not path.endswith(".html"), {each.start() for each in raw}
    items = {name for loop in _LOOP.finditer(text) for name in _VARIABLE.findall(loop[0])} if raw else set()
    bound = _bound(text)
    for each in (
        *raw,
        *(each for each in _ESCAPED.finditer(text) if each.start() not in starts),
        *_OWN_TAG.finditer(text),
    ):
        shown, line, tag = each["shown"].strip(), line_at(each.start("shown")), each.groupdict().get("tag")
        reads, filters = _parts(shown, bound)
        if not reads or line in inert or _FORM_FIELD.fullmatch(shown):
            continue
        word, is_raw = _VARIABLE.match(shown), each.start() in starts
        variable = word[0] if word else reads[0][0]
        weakness = "xss" if is_raw else "" if tag else _context(text, each.start())
        if weakness or filters or tag:
            said = f"The template writes {variable} {'without escaping it' if is_raw else 'where escaping is no help'}."
            is_escaped = re.search(r"\|\s*(e|escape\w*|force_?escape|tojson|urlencode)\b", shown)
            trusted = not (is_raw and word) or bool(is_escaped or rulebook.pattern(rules.trusted_output).search(shown))
            stored = variable in items or bool(_FIELD.match(shown))
            filters += (tag,) if tag else ()
            yield Output(
                Place(path, line, said), weakness, not is_raw, reads, filters, trusted, stored, in_page, variable
            )


def _context(text: str, at: int) -> str:
    """The weakness that escaped text can still cause after what stands before it."""
    before, contexts = text[max(0, at - _BEFORE_CHARS) : at], rulebook.family("templates").contexts
    return next(
        (name for name, ways in contexts.items() if any(rulebook.pattern(way).search(before) for way in ways)), ""
    )


def _bound(text: str) -> dict[str, list[Chain]]:
    """What the template's own variables stand for, wherever in it they are set."""
    found: dict[str, list[Chain]] = {}
    for binding in (each for wanted in _BINDINGS for each in wanted.finditer(text)):
        chain = tuple(each for each in re.split(r"\??\.", binding["value"]) if each not in ITEMS)
        for name in _VARIABLE.findall(binding["names"]) if chain else ():
            found.setdefault(name, []).append(chain)
    return found


def _parts(shown: str, bound: dict[str, list[Chain]]) -> tuple[tuple[Chain, ...], tuple[str, ...]]:
    """What an expression reads, and the functions and filters that it then applies."""
    bare = _STRING.sub(" ", _KEYS.sub(r".\1", shown))
    found = _READ.findall(_FILTER.split(bare)[0])
    functions = [chain for chain, call in reversed(found) if call and "." not in chain]
    reads = [tuple(re.split(r"\??\.", chain)) for chain, _ in found if chain not in functions]
    for chain in reads:  # which grows
        outer = ((*each, *chain[1:]) for each in bound.get(chain[0], ()))
        reads += [each for each in dict.fromkeys(outer) if each not in reads][: max(0, _READS_MAX - len(reads))]
    return tuple(reads), (*functions, *_FILTER.findall(bare))
