"""What the keeper removes, and when. Run folders are never removed."""

from collections.abc import Iterable, Mapping

from vulnhunt.audit.messages import Sweep
from vulnhunt.store.interface import FileWriter, RowWriter
from vulnhunt.store.rows import Selection, Status


def needs_snapshot(status: Status) -> bool:
    """With no finding to replay, a run that failed or was cancelled has no use for its copy of the source."""
    return not status.incomplete_reason or bool(status.confirmed)


def known(rows: RowWriter, names: Iterable[str]) -> dict[str, Status]:
    return {name: status for name in names if name.isascii() for status in rows.find(Selection(run_id=name))}


def sweep(files: FileWriter, names: set[str], statuses: Mapping[str, Status], limits: Sweep) -> None:
    if orphans := names - statuses.keys():
        files.discard_unaccepted(orphans)
    for run_id, status in statuses.items():
        if status.ended_at is not None:
            if status.ended_at <= limits.snapshots_before or not needs_snapshot(status):
                files.discard_snapshot(run_id)
            if status.ended_at <= limits.transcripts_before:
                files.discard_transcripts(run_id)
    files.sweep(limits.snapshots_before, limits.transcripts_before)
