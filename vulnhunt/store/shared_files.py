"""Run folders, snapshots and transcripts, in PostgreSQL. Each has the name there that its copy has in the cache."""

import io
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from vulnhunt.formats.layout import METADATA
from vulnhunt.formats.run import Run
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Manifest
from vulnhunt.source.integrity import Damaged
from vulnhunt.store import cache, contents, files
from vulnhunt.store.contents import Connections, Entry, Fence, File
from vulnhunt.store.home import Home, beneath, newest_first, run_folder
from vulnhunt.store.interface import StoreError
from vulnhunt.store.locks import ProcessLock
from vulnhunt.store.rows import Status
from vulnhunt.store.sql import Database

MANIFEST = "manifest.json"
_UNUSED_S = 30 * 86_400
_ALIKE_MAX = 3

_NEXT_NUMBER = """
    INSERT INTO repositories (repo_folder, last_number) VALUES (?, 1)
    ON CONFLICT (repo_folder) DO UPDATE SET last_number = repositories.last_number + 1 RETURNING last_number"""
_OF_SAME_REPOSITORY = """
    SELECT run_id FROM runs WHERE repo_folder = (SELECT repo_folder FROM runs WHERE run_id = ?) AND run_id != ?
    ORDER BY number DESC LIMIT 100"""
_EXPIRED = """
    SELECT name FROM folders JOIN runs USING (run_id) WHERE name > ? AND name < ? AND ended_at <= ?"""
# Another host may still be accepting the run, so these get a day. A folder that was moved in without a run has no id.
_ORPHANS = """
    SELECT name FROM folders WHERE written < now() - interval '1 day' AND run_id != ''
    AND NOT EXISTS (SELECT FROM runs WHERE runs.run_id = folders.run_id)"""


def name_of(folder: Path | str) -> str:
    """Of a run folder, on whichever host its path was written."""
    return str(beneath(Path("runs"), folder))


class Reader:
    def __init__(self, home: Home, connections: Connections) -> None:
        self._home = home
        self._connection = connections

    def names(self, status: Status) -> tuple[str, ...]:
        with self._connection() as db:
            return tuple(sorted(contents.listing(db, self._own(db, status))))

    def open(self, status: Status, path: str) -> BinaryIO | None:
        with self._connection() as db, suppress(UnicodeError):
            for entry in contents.listing(db, self._own(db, status), [path]).values():
                with suppress(OSError):
                    if contents.digest_of(copy := Path(status.output_dir, path).read_bytes()) == entry.digest:
                        return io.BytesIO(copy)
                return io.BytesIO(next(contents.get(db, [entry]))[1])
        return None

    def _own(self, db: Database, status: Status) -> str:
        name = name_of(status.output_dir)
        if not db.rows("SELECT FROM folders WHERE name = ? AND run_id = ?", name, status.run_id):
            raise FileNotFoundError(name)
        return name

    def kept_as(self, repo_folder: str) -> str:
        with self._connection() as db:
            moved = db.rows("SELECT repo_folder FROM moved_folders WHERE by_name = ?", repo_folder)
        return str(moved[0][0]) if moved else repo_folder

    def run_folders(self, repo_folder: str) -> list[Path]:
        with self._connection() as db:
            return newest_first(self._home.runs / repo_folder, contents.names(db, f"runs/{repo_folder}"))

    def bring(self, folder: Path, only: Sequence[str] = (), known: Mapping[str, bytes] | None = None) -> Path:
        place = folder.with_name(f".{folder.name}") if only else folder  # a part never passes for the whole
        _make_private(self._home)
        with cache.locked(place), self._connection() as db:
            entries = contents.listing(db, name_of(folder), only)
            if METADATA not in entries or not cache.holds(place, entries[METADATA]):
                _clear(place, entries)
            cache.bring(db, entries, place, METADATA, known, [folder] if only else [])
        return place

    def bring_snapshot(self, run_id: str) -> Path:
        folder = self._home.snapshots / run_id
        _make_private(self._home)
        with cache.locked(folder), self._connection() as db:
            if MANIFEST not in (entries := contents.listing(db, f"snapshots/{run_id}")):
                raise Damaged(f"The snapshot of run {run_id} is gone. Audit the target again.")
            others = (self._home.snapshots / each for (each,) in db.rows(_OF_SAME_REPOSITORY, run_id, run_id))
            cache.bring(db, entries, folder, MANIFEST, alike=list(filter(Path.is_dir, others))[:_ALIKE_MAX])
        return folder

    def bring_transcripts(self, run_id: str) -> Path:
        folder = self._home.transcripts / run_id
        _make_private(self._home)
        with cache.locked(folder), self._connection() as db:
            cache.bring(db, contents.listing(db, f"transcripts/{run_id}"), folder, "")
        return folder


@files.writing()
def _make_private(home: Home) -> None:
    home.root.mkdir(parents=True, exist_ok=True, mode=0o700)
    home.runs.parent.mkdir(exist_ok=True, mode=0o700)


@files.writing()
def _clear(folder: Path, wanted: Mapping[str, Entry]) -> None:
    """Of what is left of another run, as after the database was restored."""
    (folder / METADATA).unlink(missing_ok=True)
    for path in [each for each in folder.rglob("*") if each.is_file()]:
        if str(path.relative_to(folder)) not in wanted:
            path.unlink()


class Writer(files.Writer):
    """`fence` is called in each transaction that changes the folder or the transcripts of an accepted run."""

    def __init__(
        self,
        home: Home,
        lock: ProcessLock,
        render: Callable[[Run], Mapping[str, bytes]],
        connections: Connections,
        fence: Fence | None = None,
    ) -> None:
        super().__init__(home, lock, render)
        self._connection = connections
        self._fence = fence
        self._reader = Reader(home, connections)

    def share_snapshot(self, run_id: str) -> None:
        with files.writing(), self._connection() as db:
            found = cache.files_in(self._home.snapshots / run_id, MANIFEST, modes=True)
            contents.put(db, f"snapshots/{run_id}", run_id, found)

    def allot(self, repo_folder: str, after: int, run: Run) -> str:
        with self._connection() as db:
            folder = run_folder(self._home.runs / repo_folder, db.rows(_NEXT_NUMBER, repo_folder)[0][0])
        try:
            self._publish(folder, run, None)
        except StoreError:
            self.withdraw(str(folder))
            raise
        return str(folder)

    def withdraw(self, output_dir: str) -> None:
        with suppress(StoreError), self._connection() as db:  # then it is for a later sweep
            contents.remove(db, name_of(output_dir))
        super().withdraw(output_dir)

    def publish(self, output_dir: str, run: Run) -> None:
        self._publish(beneath(self._home.runs, output_dir), run, self._fence)

    def _publish(self, folder: Path, run: Run, fence: Fence | None) -> None:
        rendered = self._render(run)
        in_order = (File(name, rendered[name]) for name in sorted(rendered, key=lambda name: name == METADATA))
        with self._connection() as db:
            contents.put(db, name_of(folder), run.metadata.run_id, in_order, fence)
        self._reader.bring(folder, known=rendered)

    def keep(self, status: Status, artifacts: Mapping[str, bytes], transcripts: Mapping[str, str]) -> None:
        if not (artifacts or transcripts):
            return
        run_id, name = status.run_id, name_of(status.output_dir)
        # A name that no disk can hold must fail now, and not each time that the folder is brought.
        for path, content in artifacts.items():
            with cache.locked(folder := Path(status.output_dir)):
                files.write(folder / path, content, durable=False)
        said = (File(f"{agent_id}.txt", text.encode(errors="replace")) for agent_id, text in transcripts.items())
        with self._connection() as db:
            contents.put(db, name, run_id, (File(*each) for each in artifacts.items()), self._fence)
            contents.put(db, f"transcripts/{run_id}", run_id, said, self._fence)

    def mask_transcripts(self, run_id: str, masker: Masker) -> None:
        with self._connection() as db:
            stored = contents.get(db, contents.listing(db, name := f"transcripts/{run_id}").values())
            texts = ((entry.path, content.decode(errors="replace")) for entry, content in stored)
            changed = (File(path, masked.encode()) for path, text in texts if (masked := masker.text(text)) != text)
            contents.put(db, name, run_id, changed, self._fence)

    def manifest(self, run_id: str) -> Manifest:
        """A run that is cancelled in the queue may never have been on this host."""
        with suppress(Damaged):
            return super().manifest(run_id)
        self._reader.bring_snapshot(run_id)
        return super().manifest(run_id)

    def discard_snapshot(self, run_id: str) -> None:
        with self._connection() as db:
            contents.remove(db, f"snapshots/{run_id}")
        super().discard_snapshot(run_id)

    def sweep(self, snapshots_before: str, transcripts_before: str) -> None:
        with self._connection() as db:
            expired = db.rows(_ORPHANS)
            for kind, before in (("snapshots", snapshots_before), ("transcripts", transcripts_before)):
                expired += db.rows(_EXPIRED, f"{kind}/", f"{kind}0", before)
            for (name,) in expired:
                contents.remove(db, name)
            contents.collect(db)
        for folder in list(self._home.runs.glob("*/*")):
            cache.evict(folder, METADATA, time.time() - _UNUSED_S)
