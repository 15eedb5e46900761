"""What is particular to a --diff run: what of the change it left out, and which findings the change did not bring."""

from collections.abc import Iterable, Iterator, Sequence

from vulnhunt.formats.records import LEVELS, Confirmed, Record
from vulnhunt.formats.terms import some
from vulnhunt.method.grouping import grouped
from vulnhunt.method.planning.planner import AUDITED
from vulnhunt.method.state.rows import AtBase, Work
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Manifest

_NAMED_MAX = 5


def named(paths: Iterable[str]) -> str:
    return some(sorted(set(paths)), _NAMED_MAX)


def left_out(manifest: Manifest, works: Sequence[Work]) -> Iterator[str]:
    """As reasons for a partial pass."""
    if (diff := manifest.diff) is None:
        return
    purposes = {file.path: file.purpose for file in manifest.files}
    planned = (work.unit for work in works if work.unit.status not in ("out_of_scope", "not_applicable"))
    missed = {each.path for each in diff.changed} - {path for unit in planned for path in unit.starting_paths}
    by_purpose = grouped((purposes[path], path) for path in missed)
    groups = {
        "deleted files were not examined, only the code that names them": diff.deleted,
        "changed files could not be read": diff.skipped,
        "changed tests were not examined": by_purpose["test"],
        "changed vendored or generated code was not examined": by_purpose["vendored"],
        "changed source outside the scope was not examined": [path for path in missed if purposes[path] in AUDITED],
        "changed files that are not source were not examined": by_purpose["other"],
    }
    yield from (f"{words}: {named(paths)}" for words, paths in groups.items() if paths)
    if not (diff.changed or diff.deleted or diff.skipped):
        yield "no line differs from the base of the diff, so there was nothing to examine"


def predates(record: Record, at_base: AtBase | None, changed: Lines) -> bool:
    """Whether it was known at the base, and the change has neither edited its trace or places, nor made it worse."""
    if at_base is None or record.trace[0].scope != at_base.entry:
        return False
    if len(record.evidence) > at_base.places or any(changed.has(each.file, each.line) for each in record.evidence):
        return False
    if any(changed.has(step.file, step.line) for step in record.trace):
        return False
    if not isinstance(record, Confirmed):
        return True
    return at_base.severity in LEVELS[LEVELS.index(record.severity.overall_severity) :]
