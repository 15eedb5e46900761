"""Fixing a claim in the snapshot: its fingerprint, the symbols that it passes through, and the lines that it cites."""

from collections.abc import Iterable, Sequence

from vulnhunt.formats.run import Excerpt
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.history.recall import History
from vulnhunt.method.state.rows import Located
from vulnhunt.method.target.fingerprints import anchor_at, fingerprint_of, name_at, recognise
from vulnhunt.method.target.lines import Texts
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.weaknesses import SECRET, family_of

CONTEXT_LINES = 3
EXCERPT_CHARS_MAX = 300


def locate(claim: Claim, text: Texts, target: Target, history: History, masker: Masker) -> Located:
    """`text` holds every file that the claim cites."""
    cause = claim.root_cause
    anchor, neighbours = anchor_at(
        cause.file, cause.line, family_of(claim.cwe), text[cause.file], target.symbols(cause.file)
    )
    recognised = recognise(anchor, neighbours, history.anchors, target.has)
    fingerprint = recognised or history.unanchored.get((anchor.file, anchor.line))
    earlier = history.by_fingerprint.get(fingerprint) if fingerprint else None
    places = dict.fromkeys((cite.file, cite.line) for cite in claim.cites)
    return Located(
        claim=masker.struct(claim),
        fingerprint=fingerprint or fingerprint_of(anchor),
        anchor=anchor,
        scopes=tuple(name_at(target.symbols(cite.file), cite.line) for cite in claim.trace),
        excerpts=tuple(_excerpt(path, line, text[path], masker) for path, line in places),
        prior_status=earlier.status if earlier else history.unseen,
        disproved=earlier.disproof(claim) if earlier else None,
    )


def secret_lines(claims: Iterable[Claim], text: Texts) -> list[str]:
    """The lines on which these claims say that a secret stands."""
    causes = (claim.root_cause for claim in claims if family_of(claim.cwe) == SECRET)
    return [text[cause.file][cause.line - 1] for cause in causes]


def _excerpt(path: str, line: int, lines: Sequence[str], masker: Masker) -> Excerpt:
    first = max(1, line - CONTEXT_LINES)
    masked = map(masker.text, lines[first - 1 : line + CONTEXT_LINES])
    cut = (each if len(each) <= EXCERPT_CHARS_MAX else f"{each[:EXCERPT_CHARS_MAX]}…" for each in masked)
    return Excerpt(file=path, line=line, first=first, lines=tuple(cut))
