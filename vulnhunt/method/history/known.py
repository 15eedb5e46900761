"""Which of a run's results its team knows of already: by a triage decision, or from before a diff's change."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from vulnhunt.formats.records import Record, Rejected
from vulnhunt.formats.run import Anchor, Detail, Earlier, Triage
from vulnhunt.method.history import diffs, triage
from vulnhunt.method.state.rows import Located, Recalled
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Diff


class Known:
    def __init__(
        self, recalled: Iterable[Recalled], decisions: Mapping[str, Triage], diff: Diff | None, today: str
    ) -> None:
        self._recalled = {each.earlier.fingerprint: each for each in recalled}
        self._decisions, self._today = decisions, today
        self._edited = Lines(Lines(diff.moved).lacks(diff.changed) if diff else ())

    def detail(self, record: Record, detail: Detail, other_ways: Iterable[Located]) -> Detail:
        """A way in that the change has edited makes it count, even if the record shows another."""
        if isinstance(record, Rejected):
            return detail
        recalled = self._recalled.get(detail.fingerprint)
        decision, is_new_again = self._decided(detail.fingerprint, detail.anchor)
        is_old = diffs.predates(record, recalled.at_base if recalled else None, self._edited)
        is_old &= not any(self._edited.has(*cite.place) for way in other_ways for cite in way.claim.trace)
        return replace(detail, triage=decision, predates_change=is_old and not is_new_again)

    def earlier(self, earlier: Earlier) -> Earlier:
        decision, is_new_again = self._decided(earlier.fingerprint, earlier)
        return replace(earlier, triage=decision, predates_change=earlier.predates_change and not is_new_again)

    def _decided(self, fingerprint: str, now: Anchor | Earlier) -> tuple[Triage | None, bool]:
        """With whether it was the diff's change that ended the decision."""
        recalled, decision = self._recalled.get(fingerprint), self._decisions.get(fingerprint)
        if decision is None or decision.state == "open":
            return decision, False
        decision = triage.as_of(decision, now, recalled, self._today)
        at_base = recalled.at_base if recalled else None
        return decision, at_base is not None and now.trace_code not in (decision.trace_code, at_base.trace_code)
