"""Each record as the reports show it: labelled, joined to its detail, and with its trace laid over the source."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby

from msgspec import Struct

from vulnhunt.formats.records import NeedsValidation, Record, rank_of
from vulnhunt.formats.run import Detail, Run, Triage, Urgency
from vulnhunt.method.grouping import grouped
from vulnhunt.method.priority import lead_rank, urgency_of
from vulnhunt.reports.wording import EARLIER, sentence, way_in

_LETTERS = {"confirmed": "F", "needs_validation": "L", "rejected": "R"}
_STEPS = {"entrypoint": "Input arrives", "propagation": "Passed on", "sink": "Takes effect"}


class Note(Struct, frozen=True):
    label: str
    text: str
    root_cause: bool = False


class SourceLine(Struct, frozen=True):
    number: int
    text: str | None  # None when the run kept no excerpt
    notes: tuple[Note, ...]


class Passage(Struct, frozen=True):
    """Consecutive lines of one file."""

    file: str
    lines: tuple[SourceLine, ...]


class Entry:
    def __init__(self, label: str, record: Record, detail: Detail, facts: Mapping[str, str]) -> None:
        self.label = label  # F1, L2, R3: short, and good for this run only
        self.record = record
        self.detail = detail
        self.severity = record.level or ""  # empty unless confirmed
        self.suppressed = detail.suppressed
        self.urgency = _urgency(record, detail)  # None unless it is a lead
        self.priority = self.urgency.priority if self.urgency else ""
        self.way_in = way_in(self.urgency) if self.urgency else ""
        self.level = "suppressed" if detail.suppressed else self.severity or self.priority
        self.where = f"{record.evidence[0].file}:{record.evidence[0].line}"
        self.places = [f"{each.file}:{each.line}" for each in record.evidence[1:]]  # with the same cause and fix
        self.triage = _triage(detail.triage) if detail.triage else ""
        self.earlier = "Known before this change" if detail.predates_change else EARLIER[detail.prior_status]
        self.facts = [(name, facts.get(name, "Its text is not in this run.")) for name in detail.facts]

    @property
    def passages(self) -> tuple[Passage, ...]:
        """The cited lines in their context, in the order that the trace first reaches them."""
        notes: dict[tuple[str, int], list[Note]] = defaultdict(list)
        for number, step in enumerate(self.record.trace, 1):
            notes[step.file, step.line].append(Note(f"{number}. {_STEPS[step.kind]}", step.description))
        for number, evidence in enumerate(self.record.evidence):
            cited = notes[evidence.file, evidence.line]
            if number == 0 and cited and cited[-1].text == evidence.description:
                cited[-1] = Note(f"{cited[-1].label}; the root cause", evidence.description, root_cause=True)
            elif number == 0:
                cited.append(Note("Root cause", evidence.description, root_cause=True))
            elif all(note.text != evidence.description for note in cited):
                cited.append(Note("Same cause", evidence.description))
        source = {
            (excerpt.file, number): text
            for excerpt in self.detail.excerpts
            for number, text in enumerate(excerpt.lines, excerpt.first)
        }
        passages, shown = [], set()
        for file, line in notes:
            if (file, line) in shown:
                continue
            first = last = line
            while (file, first - 1) in source and (file, first - 1) not in shown:
                first -= 1
            while (file, last + 1) in source and (file, last + 1) not in shown:
                last += 1
            places = [(file, number) for number in range(first, last + 1)]
            shown.update(places)
            lines = (SourceLine(place[1], source.get(place), tuple(notes.get(place, ()))) for place in places)
            passages.append(Passage(file, tuple(lines)))
        return tuple(passages)


def entries_of(run: Run, verdict: str) -> tuple[Entry, ...]:
    """What still needs attention first, then by severity or priority, then by place."""
    pairs = [pair for pair in zip(run.findings, run.details, strict=True) if pair[0].verdict == verdict]
    pairs.sort(key=_rank)
    if verdict == "needs_validation":
        # Among leads of one rank, many of one kind would bury the others, so they go together and last.
        kinds = grouped((_kind(*pair), pair) for pair in pairs)
        ranked = sorted(kinds.values(), key=lambda kind: (_rank(kind[0])[:3], len(kind)))
        pairs = [pair for kind in ranked for pair in kind]
    facts = dict(run.metadata.operator_facts)
    return tuple(Entry(f"{_LETTERS[verdict]}{number}", *pair, facts) for number, pair in enumerate(pairs, 1))


def alike(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Neighbours that have the same title, priority and advice, and lack the same fact."""
    return [list(group) for _, group in groupby(entries, lambda entry: _kind(entry.record, entry.detail))]


def _urgency(record: Record, detail: Detail) -> Urgency | None:
    """A folder of format 1 stores none."""
    return (detail.urgency or urgency_of(record, detail.cwe)) if isinstance(record, NeedsValidation) else None


def _kind(record: Record, detail: Detail) -> object:
    urgency = _urgency(record, detail)
    said = (urgency.priority, urgency.reason, urgency.advice) if urgency else ()
    return detail.suppressed, record.title, said, record.blockers if isinstance(record, NeedsValidation) else ()


def _rank(pair: tuple[Record, Detail]) -> tuple[bool, int, tuple[object, ...], str, int]:
    record, detail = pair
    root = record.evidence[0]
    return detail.suppressed, rank_of(record.level), lead_rank(_urgency(record, detail)), root.file, root.line


def _triage(triage: Triage) -> str:
    who = f"by {triage.author} on {triage.decided_at[:10]}"
    if triage.source:
        who = f"by {triage.author} " * bool(triage.author) + f"in {triage.source}"
    reason = sentence(triage.reason)
    if triage.state == "open":
        return f"Marked open {who}: {reason}"
    decision = "a false positive" if triage.state == "false-positive" else "an accepted risk"
    if triage.reopened:
        return f"Reopened. {sentence(triage.reopened)} It had been suppressed as {decision} {who}: {reason}"
    return f"Suppressed as {decision} {who}, {f'until {triage.until}' if triage.until else 'with no expiry'}: {reason}"
