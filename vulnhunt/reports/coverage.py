"""What a run looked at and what it did not, from its ledger and its files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec import Struct

from vulnhunt.formats.run import FileCoverage, Run
from vulnhunt.formats.units import Unit
from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.reports.wording import count, plain

Outcome: TypeAlias = Literal[
    "confirmed", "lead", "unchecked", "nothing", "blocked", "missed", "out_of_scope", "not_applicable"
]

OUTCOMES: dict[Outcome, str] = {
    "confirmed": "With a confirmed finding",
    "lead": "With a lead",
    "unchecked": "With an unchecked candidate",
    "nothing": "Looked at, nothing found",
    "blocked": "Looked at, not settled",
    "missed": "Not looked at",
    "out_of_scope": "Not looked at: out of scope",
    "not_applicable": "Does not apply",
}

# Reasons are often a model's own words, so there can be as many as there are units.
REASONS_MAX = 20

_LANGUAGE = re.compile(r"(.*? these classes in )([^.]+)(\..*)")


class Tally:
    """Units that apply: each is examined, blocked or not looked at."""

    def __init__(self, outcomes: Iterable[Outcome], name: str = "") -> None:
        counts = Counter(outcomes)
        self.name = name
        self.examined = counts["confirmed"] + counts["lead"] + counts["unchecked"] + counts["nothing"]
        self.blocked = counts["blocked"]
        self.missed = counts["missed"] + counts["out_of_scope"]
        self.total = self.examined + self.blocked + self.missed


class Gap:
    """Units left for one reason."""

    def __init__(self, reason: str, units: Sequence[Unit]) -> None:
        self.reason = reason
        self.units = len(units)
        self.classes = Counter(unit.attack_class for unit in units).most_common()
        self.surfaces = distinct(unit.surface for unit in units)


class Unread(Struct, frozen=True, kw_only=True):
    """Files that were not read in full, for one reason."""

    state: str
    reason: str
    paths: tuple[str, ...]


class Coverage:
    def __init__(self, run: Run) -> None:
        verdicts = {record.fingerprint: record.verdict for record in run.findings}
        self.outcomes = [_outcome(unit, verdicts) for unit in run.ledger]  # one for each unit of the ledger
        pairs = list(zip(run.ledger, self.outcomes, strict=True))
        counts = Counter(self.outcomes)
        self.counts = [(outcome, counts[outcome]) for outcome in OUTCOMES if counts[outcome]]
        self.units = Tally(self.outcomes)
        by_class = grouped((unit.attack_class, outcome) for unit, outcome in pairs)
        classes = (Tally(each, name) for name, each in by_class.items())
        self.classes = sorted((each for each in classes if each.total), key=lambda each: (-each.total, each.name))
        self.missed = _gaps(unit for unit, outcome in pairs if outcome in ("missed", "out_of_scope"))
        self.blocked = _gaps(unit for unit, outcome in pairs if outcome == "blocked")
        fruitful = (unit for unit, outcome in pairs if outcome in ("confirmed", "lead", "unchecked"))
        self.unfinished = _gaps(unit for unit in fruitful if unit.unresolved)  # a question is left there as well
        self.files = _files(run.files)  # a sentence
        self.unread = _unread(run.files)
        self.lines = sum(file.lines for file in run.files)
        self.lines_read = sum(file.lines_read for file in run.files)


def why_left(unit: Unit) -> str:
    if unit.unresolved:
        return plain(unit.unresolved[0])
    return "Started, but not finished." if unit.status == "in_progress" else "Planned, but not started."


def _outcome(unit: Unit, verdicts: Mapping[str, str]) -> Outcome:
    match unit.status:
        case "candidate":
            found = {verdicts.get(fingerprint) for fingerprint in unit.result_fingerprints}
            if "confirmed" in found:
                return "confirmed"
            if "needs_validation" in found:
                return "lead"
            if found != {"rejected"}:
                return "unchecked"
            return "blocked" if unit.unresolved else "nothing"
        case "covered":
            return "nothing"
        case "blocked" | "out_of_scope" | "not_applicable":
            return unit.status
        case _:
            return "missed"


def _gaps(units: Iterable[Unit]) -> tuple[Gap, ...]:
    # Reasons that differ only in naming the unit's class are one reason.
    by_reason = grouped((why_left(unit).replace(f'"{unit.attack_class}"', "these classes"), unit) for unit in units)
    # What the owner left out on purpose comes after what the run failed to reach.
    groups = sorted(
        _across_languages(by_reason), key=lambda each: (each[1][0].status == "out_of_scope", -len(each[1]), each[0])
    )
    if len(groups) > REASONS_MAX:
        rest = groups[REASONS_MAX - 1 :]
        others = f"{count(len(rest), 'other reason')}, each given in coverage-ledger.json."
        groups[REASONS_MAX - 1 :] = [(others, [unit for _, each in rest for unit in each])]
    return tuple(Gap(reason, group) for reason, group in groups)


def _across_languages(by_reason: Mapping[str, list[Unit]]) -> Iterator[tuple[str, list[Unit]]]:
    """Languages share a reason only if they lack the same classes; otherwise it would be untrue of some."""
    merged: dict[tuple[str, str, frozenset[str]], dict[str, list[Unit]]] = defaultdict(dict)
    for reason, units in by_reason.items():
        if match := _LANGUAGE.fullmatch(reason):
            merged[match[1], match[3], frozenset(unit.attack_class for unit in units)][match[2]] = units
        else:
            yield reason, units
    for (before, after, _), languages in merged.items():
        yield f"{before}{', '.join(sorted(languages))}{after}", [unit for each in languages.values() for unit in each]


def _files(files: Sequence[FileCoverage]) -> str:
    states = Counter(file.state for file in files)
    skipped = states.pop("skipped", 0)
    parts = [f"{states['read']:,} of {count(states.total(), 'file')} read in full"]
    if states["partly_read"]:
        parts.append(f"{states['partly_read']:,} in part")
    if states["not_read"]:
        parts.append(f"{states['not_read']:,} not at all")
    more = f"; {count(skipped, 'more file or folder', 'more files or folders')} skipped" if skipped else ""
    return f"{', '.join(parts)}{more}."


def _unread(files: Sequence[FileCoverage]) -> tuple[Unread, ...]:
    groups = []
    for state, label in (("not_read", "Not read"), ("partly_read", "Partly read"), ("skipped", "Skipped")):
        # A partly read file's reason tends to count its lines, which would give each a group to itself.
        alike = (file for file in files if file.state == state)
        by_reason = grouped(("" if state == "partly_read" else file.reason, file.path) for file in alike)
        ranked = sorted(by_reason.items(), key=lambda each: (-len(each[1]), each[0]))
        if len(ranked) > REASONS_MAX:
            rest = [path for _, paths in ranked[REASONS_MAX - 1 :] for path in paths]
            ranked[REASONS_MAX - 1 :] = [("Other reasons, each given in coverage-files.json.", rest)]
        groups += [Unread(state=label, reason=plain(reason), paths=tuple(paths)) for reason, paths in ranked]
    return tuple(groups)
