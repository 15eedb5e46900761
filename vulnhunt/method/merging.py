"""Candidates that become one, and come apart again where one verdict does not answer for them all."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from vulnhunt.method.draft import Draft
from vulnhunt.method.grouping import distinct
from vulnhunt.method.history.locating import with_places
from vulnhunt.method.priority import privilege
from vulnhunt.method.state import ledger
from vulnhunt.method.state.events import Illegal
from vulnhunt.method.state.rows import Candidate, Located
from vulnhunt.method.target.fingerprints import fingerprint_of, place_of
from vulnhunt.method.target.weaknesses import SECRET, kind_of

_OTHER_WAYS_MAX = 3


def _privilege(located: Located) -> int:
    return privilege(located.claim.access, located.reach)


def propose(draft: Draft, new: Candidate) -> str:
    """Merge a candidate into those with its root cause, and give the fingerprint under which it will be judged."""
    located = new.located
    old = draft.candidate(located.fingerprint)
    is_open = old and old.finders and old.stage in ("proposed", "merged")
    if old and is_open and place_of(old.located.anchor) != place_of(located.anchor):
        # Two root causes resemble one of an earlier run. Only the first inherits, or the second would be hidden.
        located = replace(located, fingerprint=fingerprint_of(located.anchor), prior_status="new", disproved=None)
        new, old = replace(new, located=located), draft.candidate(located.fingerprint)
    if old is None:
        draft.put(replace(new, stage="final") if located.disproved else new)
    elif old.stage == "final" and old.verdict is None and not located.disproved:
        # An earlier run disproved one way to this root cause, and this is another.
        draft.put(replace(new, units=distinct((*old.units, *new.units))))
    elif old.stage in ("proposed", "merged"):
        draft.put(old := replace(_one_of(old, new), stage=old.stage, merged_into=old.merged_into))
        while old.stage == "merged":
            whole = draft.candidate(old.merged_into)
            assert whole, "no candidate is ever removed"
            draft.put(old := _with(whole, old))
        return old.fingerprint
    return located.fingerprint


def _one_of(old: Candidate, new: Candidate) -> Candidate:
    """The claim with the least privileged attacker leads. Those with another way in wait behind it."""
    if not old.finders:  # a claim that is only carried from an earlier run gives way to today's
        kept, behind = replace(new, artifacts=(*new.artifacts, *old.artifacts)), None
    elif new.located.disproved:
        kept, behind = old, None
    else:
        kept, other = sorted((old, new), key=lambda each: _privilege(each.located))
        behind = with_places(other.located, ())
    ways: dict[object, Located] = {}
    for each in filter(None, (kept.located, *old.other_ways, behind)):
        entry = each.claim.trace[0]
        ways.setdefault((_privilege(each), entry.file, each.scopes[0]), each)
    return replace(
        kept,
        located=with_places(kept.located, (*old.located.places, *new.located.places)),
        other_ways=tuple(sorted(list(ways.values())[1:], key=_privilege)[:_OTHER_WAYS_MAX]),
        units=distinct((*old.units, *new.units)),
        finders=distinct((*old.finders, *new.finders)),
    )


def kind_to_merge(candidate: Candidate) -> str:
    """Only candidates of one kind can share a cause. Empty if it must keep a record of its own.

    An earlier run's record does, since triage and `compare` go by its fingerprint. So does each secret.
    """
    located = candidate.located
    is_free = candidate.stage == "proposed" and located.prior_status in ("none", "new")
    return kind_of(located.claim.cwe) if is_free and located.anchor.family != SECRET else ""


def join(draft: Draft, fingerprints: Iterable[str]) -> None:
    """These have one cause and one fix."""
    named = [draft.candidate(each) for each in distinct(fingerprints)]
    kinds = {kind_to_merge(each) if each else "" for each in named}
    if len(kinds) != 1 or not all(kinds):
        raise Illegal("only new candidates of one kind can be merged")
    whole, *parts = sorted(filter(None, named), key=lambda each: (_privilege(each.located), each.fingerprint))
    for part in parts:
        whole = _with(whole, part)
        draft.put(replace(part, stage="merged", merged_into=whole.fingerprint))
        for handle in part.units:
            draft.put(ledger.rename(draft.work(handle), part.fingerprint, whole.fingerprint))
    draft.put(whole)


def _with(whole: Candidate, part: Candidate) -> Candidate:
    places = (with_places(part.located, ()), *part.located.places, *whole.located.places)
    return replace(
        whole,
        located=with_places(whole.located, places),
        units=distinct((*whole.units, *part.units)),
        finders=distinct((*whole.finders, *part.finders)),
    )


def left_out(draft: Draft, before: Candidate, after: Candidate) -> Iterator[Candidate]:
    """The places that a verdict has dropped, each as a candidate of its own, unless it is one already."""
    kept = {cite.place for cite in after.located.claim.causes}
    for place in before.located.places:
        if place.claim.root_cause.place in kept:
            continue
        if (known := draft.candidate(place.fingerprint)) is None:
            yield Candidate(located=place, units=(), finders=before.finders)
        elif known.stage == "merged":
            yield replace(known, located=with_places(known.located, ()), stage="proposed", merged_into="")
