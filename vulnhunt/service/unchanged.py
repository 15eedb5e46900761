"""Whether an earlier run already says all that a new one would. In any doubt it does not."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import anyio
import msgspec

from sandbox.interface import Toolchain
from vulnhunt.errors import InputError
from vulnhunt.formats.run import Metadata, Triage
from vulnhunt.reports.checking import check
from vulnhunt.reports.reading import read_run
from vulnhunt.service.stored_runs import StoredRuns
from vulnhunt.store.rows import Admission, Selection, Status


def digest_of(*inputs: object) -> str:
    return hashlib.sha256(msgspec.json.encode(inputs, enc_hook=str)).hexdigest()[:32]


async def standing_run(stored: StoredRuns, admission: Admission, toolchain: Toolchain | None) -> Status | None:
    """The caller's latest run of the repository, if it stands in for this one."""
    for status in await stored.find(Selection(user=admission.user, repo_folder=admission.repo_folder, limit=1)):
        if status.run_status == "complete":
            decisions = (await stored.query(lambda rows: rows.decisions(admission.repo_folder))).values()
            folder, snapshots = await stored.bring_folder(status), stored.home.snapshots
            if await anyio.to_thread.run_sync(_stands, folder, snapshots, admission.metadata, toolchain, decisions):
                return status
    return None


def _stands(
    folder: Path, snapshots: Path, new: Metadata, toolchain: Toolchain | None, decisions: Iterable[Triage]
) -> bool:
    try:
        old = read_run(folder).metadata
        same = (old.inputs, old.toolchain, old.sandbox_faults) == (new.inputs, toolchain, 0)
        return (
            same
            and all(_had_it(old, each, new.started_at) for each in decisions)
            and not check(folder, snapshots).errors
        )
    except InputError:
        return False


def _had_it(run: Metadata, decision: Triage, now: str) -> bool:
    """Whether the run saw the decision as it stands now."""
    ended = run.ended_at or ""
    return decision.decided_at < ended and not (decision.until and ended[:10] <= decision.until < now[:10])
