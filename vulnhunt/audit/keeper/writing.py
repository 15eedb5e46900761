"""The keeper's writes that need both rows and files, in an order that a crash cannot harm. All of it blocks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from vulnhunt.audit.quotas import Quotas
from vulnhunt.formats.run import Run, Triage
from vulnhunt.method import export
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import View
from vulnhunt.method.target.masking import Masker
from vulnhunt.source.integrity import Damaged
from vulnhunt.store import fence
from vulnhunt.store.interface import Fenced, FileWriter, KeyReused, Passing, RowWriter, StoreError
from vulnhunt.store.rows import Admission, Selection, Status, Update

log = logging.getLogger(__name__)


@dataclass
class Pending(Update):
    """With the files that go with the rows."""

    artifacts: dict[str, bytes] = field(default_factory=dict)
    transcripts: dict[str, str] = field(default_factory=dict)
    masker: Masker | None = None  # for transcripts that are written already


def accept(rows: RowWriter, files: FileWriter, admission: Admission, quotas: Quotas, process: str, day: str) -> Status:
    for stored in rows.find(Selection(run_id=admission.run_id)):
        return stored
    if earlier := rows.accepted_before(admission.user, admission.idempotency_key, admission.order_digest):
        return earlier
    quotas.check_cap(admission.cap_microusd)
    metadata = admission.metadata
    status = Status(
        run_id=metadata.run_id,
        repo=metadata.repo,
        target=metadata.target,
        user=admission.user,
        output_dir=files.allot(admission.repo_folder, rows.last_number(admission.repo_folder), Run(metadata=metadata)),
        idempotency_key=admission.idempotency_key,
        started_at=metadata.started_at,
        model=metadata.model,
        verifier_model=metadata.verifier_model,
        budget=metadata.budget,
        max_cost_usd=metadata.max_cost_usd,
    )
    try:
        accepted = rows.accept(admission, status, process, day, quotas.daily_microusd)
    except (StoreError, KeyReused):
        files.withdraw(status.output_dir)
        raise
    if accepted.run_id != status.run_id:
        files.withdraw(status.output_dir)
    return accepted


def commit(rows: RowWriter, files: FileWriter, runs: Sequence[Pending], day: str) -> dict[str, StoreError]:
    """One transaction for all, unless that fails. Gives the runs of which nothing was committed, with the cause."""
    failed: dict[str, StoreError] = {}
    # Files first: a row may never name an artifact that is not there.
    for run in runs:
        try:
            with fence.under(run.epoch):
                files.keep(run.status, run.artifacts, run.transcripts)
                if run.masker is not None:
                    files.mask_transcripts(run.status.run_id, run.masker)
        except Exception as error:
            failed[run.status.run_id] = error if isinstance(error, StoreError) else StoreError(repr(error))
    return failed | _commit_rows(rows, [run for run in runs if run.status.run_id not in failed], day)


def _commit_rows(rows: RowWriter, runs: Sequence[Update], day: str) -> dict[str, StoreError]:
    try:
        rows.commit(runs, day)
    except StoreError as error:
        if len(runs) == 1 or (isinstance(error, Passing) and not isinstance(error, Fenced)):
            return {run.status.run_id: error for run in runs}
        return {run_id: cause for run in runs for run_id, cause in _commit_rows(rows, [run], day).items()}
    return {}


def publish(
    files: FileWriter, admission: Admission, output_dir: str, view: View, decisions: Mapping[str, Triage]
) -> Stop | None:
    """None if all of it was written. A run whose files do not pass the validators says so, and claims nothing."""
    try:
        files.publish(output_dir, export.run_of(admission.metadata, view, files.manifest(admission.run_id), decisions))
    except StoreError:
        raise
    except Exception as error:
        is_ours = not isinstance(error, Damaged)
        log.error("the results of %s could not be written", admission.run_id, exc_info=is_ours)
        stop = Stop("internal_error", f"The results could not be written: {repr(error) if is_ours else error!s:.500}")
        bare = replace(view, progress=replace(view.progress, ending=stop), works=(), candidates=())
        files.publish(output_dir, Run(metadata=export.metadata_of(admission.metadata, bare)))
        return stop
    return None
