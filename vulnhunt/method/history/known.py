"""Which of a run's results its team knows of already: by a triage decision, or from before a diff's change."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.formats.records import Record, Rejected
from vulnhunt.formats.run import Detail, Earlier, Metadata, Triage
from vulnhunt.method.history import diffs, triage
from vulnhunt.method.state.rows import Located, Recalled
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Diff


class Known:
    def __init__(
        self, recalled: Iterable[Recalled], decisions: Mapping[str, Triage], diff: Diff | None, metadata: Metadata
    ) -> None:
        self._recalled = {each.earlier.fingerprint: each for each in recalled}
        self._decisions, self._today = decisions, metadata.ended_at or ""
        self._project = triage.ProjectDecisions(metadata)
        self._edited = Lines(Lines(diff.moved).lacks(diff.changed) if diff else ())

    def detail(self, record: Record, detail: Detail, other_ways: Iterable[Located]) -> Detail:
        """A way in that the change has edited makes it count, even if the record shows another."""
        if isinstance(record, Rejected):
            return detail
        recalled, files = self._recalled.get(detail.fingerprint), [each.file for each in record.evidence]
        decision, is_new_again = self._decided(detail.fingerprint, detail.cwe, files, detail.anchor)
        is_old = diffs.predates(record, recalled.at_base if recalled else None, self._edited)
        is_old &= not any(self._edited.has(*cite.place) for way in other_ways for cite in way.claim.trace)
        return replace(detail, triage=decision, predates_change=is_old and not is_new_again)

    def earlier(self, earlier: Earlier) -> Earlier:
        files = [earlier.file, *(each.file for each in earlier.places)]
        decision, is_new_again = self._decided(earlier.fingerprint, earlier.cwe, files, earlier)
        return replace(earlier, triage=decision, predates_change=earlier.predates_change and not is_new_again)

    def _decided(
        self, fingerprint: str, cwe: int | None, files: Sequence[str], now: triage.Code
    ) -> tuple[Triage | None, bool]:
        """With whether it was the diff's change that ended the decision."""
        recalled, found = self._recalled.get(fingerprint), self._project.about(fingerprint, cwe, files, now)
        if stored := self._decisions.get(fingerprint):
            found.append(triage.as_of(stored, now, recalled, self._today))
        decision = max(found, key=lambda each: (each.suppresses, each.state != "open"), default=None)
        if decision is None or decision.state == "open":
            return decision, False
        at_base = recalled.at_base if recalled else None
        return decision, at_base is not None and now.trace_code not in (decision.trace_code, at_base.trace_code)
