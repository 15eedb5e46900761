"""Finding and reading the earlier runs that a new one adds to. These functions block."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from vulnhunt.errors import InputError
from vulnhunt.formats.layout import DETAILS, METADATA
from vulnhunt.formats.run import Anchor, Detail, Earlier, Metadata, Run
from vulnhunt.method.history.recall import History, recall
from vulnhunt.method.target.fingerprints import named_by
from vulnhunt.method.target.survey import Manifest
from vulnhunt.reports.access import Folder
from vulnhunt.reports.checking import first_error
from vulnhunt.reports.foreign import read_earlier
from vulnhunt.reports.reading import convert
from vulnhunt.source.access import Reader
from vulnhunt.store.interface import FileReader

# Of whole runs, and again of scoped ones, so that a day of pull requests does not push out last night's audit.
RUNS_MAX = 10
_FOLDERS_MAX = 2000


def history_of(
    files: FileReader, repo_folder: str, named: Sequence[str], manifest: Manifest, reader: Reader | None
) -> tuple[History, list[str]]:
    """With what could not be read. A folder that the user named must be readable, by the `reader` if there is one."""
    notices: list[str] = []
    runs = {str(folder): run for folder, run in reversed(list(_latest(files, repo_folder, notices)))}
    for folder in map(Path, named):
        run = read_earlier(folder, reader)
        if error := first_error(Folder(folder, reader), run):
            notices.append(f"The earlier run {folder} was left out, because it does not validate: {error}")
            continue
        if all(run.metadata.run_id != each.metadata.run_id or not each.files for each in runs.values()):
            runs[str(folder)] = run
        if not run.metadata.vulnhunt_version:
            notices += (f"{folder}: {notice}" for notice in run.metadata.notices)
    # Another tool's run has no hashes, so what ours say of the same thing is better known.
    in_order = sorted(runs.items(), key=lambda each: (bool(each[1].files), each[1].metadata.started_at))
    return recall(in_order, manifest), notices


def root_causes_named(
    files: FileReader, repo_folder: str, repo: str, given: Sequence[str]
) -> dict[str, Anchor | Earlier]:
    """The fingerprints that `given` stand for, each with its code as the latest run to look had it."""
    codes: dict[str, Anchor | Earlier] = {}
    for folder in files.run_folders(repo_folder)[:_FOLDERS_MAX]:
        with suppress(InputError):
            opened = Folder(files.bring(folder, (METADATA, DETAILS)))
            earlier = convert(METADATA, opened.json(METADATA), Metadata).earlier
            details = convert(DETAILS, opened.json(DETAILS), dict[str, Detail])
            own = {each.fingerprint: each for each in earlier if not each.closed_in}
            codes = own | {key: detail.anchor for key, detail in details.items()} | codes
        if codes.keys() >= set(given):
            break
    if not codes:
        raise InputError(f"No run of {repo} here has a finding. Audit it first, or name its identity with --repo-id.")
    return {each: codes[each] for each in (named_by(name, codes, f"the runs of {repo}") for name in given)}


def _latest(files: FileReader, repo_folder: str, notices: list[str]) -> Iterator[tuple[Path, Run]]:
    room = {True: RUNS_MAX, False: RUNS_MAX}
    owed: set[str] = set()  # the runs that recorded what later ones have left unsettled, however old they are
    met: set[str] = set()
    for folder in files.run_folders(repo_folder)[:_FOLDERS_MAX]:
        try:
            metadata = convert(METADATA, Folder(files.bring(folder, (METADATA,))).json(METADATA), Metadata)
            wanted = room[metadata.narrowed] > 0 or metadata.run_id in owed
            owed.discard(metadata.run_id)
            if metadata.run_status != "in_progress" and metadata.agents_spent and wanted:
                room[metadata.narrowed] -= 1
                owed |= {
                    each.recorded_in for each in metadata.earlier if not each.closed_in and each.fingerprint not in met
                }
                met |= {each.fingerprint for each in metadata.earlier}
                yield folder, read_earlier(files.bring(folder))
        except InputError as error:
            if len(notices) < RUNS_MAX:
                notices.append(f"The earlier {folder.name} could not be read, so its work may be repeated: {error}")
        if room[False] <= 0 and not owed:
            return
