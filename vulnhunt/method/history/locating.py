"""Fixing a claim in the snapshot: its fingerprint, the symbols that it passes through, and the lines that it cites."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from vulnhunt.formats.run import Excerpt
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.history.recall import History
from vulnhunt.method.history.triage import trace_code
from vulnhunt.method.state.rows import Located, Reach
from vulnhunt.method.target.fingerprints import anchor_at, fingerprint_of, name_at, recognise
from vulnhunt.method.target.lines import Texts
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.weaknesses import SECRET, family_of

CONTEXT_LINES = 3
EXCERPT_CHARS_MAX = 300
_GUARDS_MAX = 10


def locate(claim: Claim, text: Texts, target: Target, history: History, masker: Masker) -> Located:
    """`text` holds every file that the claim cites."""
    cause = claim.root_cause
    anchor, neighbours = anchor_at(
        cause.file, cause.line, family_of(claim.cwe), text[cause.file], target.symbols(cause.file)
    )
    recognised = recognise(anchor, neighbours, history.anchors, target.has)
    fingerprint = recognised or history.unanchored.get((anchor.file, anchor.line))
    earlier = history.by_fingerprint.get(fingerprint) if fingerprint else None
    places = dict.fromkeys(cite.place for cite in claim.traced)
    located = Located(
        claim=masker.struct(claim),
        fingerprint=fingerprint or fingerprint_of(anchor),
        anchor=replace(anchor, trace_code=trace_code(claim, target)),
        scopes=tuple(name_at(target.symbols(cite.file), cite.line) for cite in claim.trace),
        excerpts=tuple(_excerpt(path, line, text[path], masker) for path, line in places),
        prior_status=earlier.status if earlier else history.unseen,
        disproved=earlier.disproof(claim) if earlier else None,
        reach=_reach(claim, target, masker),
    )
    alone = (replace(claim, root_cause=cite, trace=(cite,), places=()) for cite in claim.places)
    return with_places(located, [locate(each, text, target, history, masker) for each in alone])


def with_places(located: Located, others: Iterable[Located]) -> Located:
    """With these as its other places, and no more. Of two on one line, the first counts."""
    by_line = {each.claim.root_cause.place: each for each in reversed((located, *others))}
    places = tuple(each for _, each in sorted(by_line.items()) if each is not located)
    claim = replace(located.claim, places=tuple(each.claim.root_cause for each in places))
    excerpts = {(each.file, each.line): each for owner in (*places, located) for each in owner.excerpts}
    cited = dict.fromkeys(cite.place for cite in claim.cites)
    return replace(located, claim=claim, places=places, excerpts=tuple(excerpts[each] for each in cited))


def _reach(claim: Claim, target: Target, masker: Masker) -> Reach | None:
    """The innermost entry point around the first step that has one. Of two as small, the one with no guard."""
    for cite in claim.trace:
        around = (each for each in target.entries(cite.file) if each.range.holds(cite.file, cite.line))
        if entry := min(around, key=lambda each: (each.range.lines, bool(each.guards)), default=None):
            is_local = entry.kind in ("command", "library")
            named = entry.symbol if is_local else f"the handler {entry.symbol}"
            route = f"{','.join(entry.methods)} {entry.route}".strip() if entry.route else named
            return Reach(
                route=masker.text(route)[:EXCERPT_CHARS_MAX],
                guards=tuple(masker.text(each)[:EXCERPT_CHARS_MAX] for each in entry.guards[:_GUARDS_MAX]),
                is_local=is_local,
            )
    return None


def secret_lines(claims: Iterable[Claim], text: Texts) -> list[str]:
    """The lines on which these claims say that a secret stands."""
    causes = (claim.root_cause for claim in claims if family_of(claim.cwe) == SECRET)
    return [text[cause.file][cause.line - 1] for cause in causes]


def _excerpt(path: str, line: int, lines: Sequence[str], masker: Masker) -> Excerpt:
    first = max(1, line - CONTEXT_LINES)
    masked = map(masker.text, lines[first - 1 : line + CONTEXT_LINES])
    cut = (each if len(each) <= EXCERPT_CHARS_MAX else f"{each[:EXCERPT_CHARS_MAX]}…" for each in masked)
    return Excerpt(file=path, line=line, first=first, lines=tuple(cut))
