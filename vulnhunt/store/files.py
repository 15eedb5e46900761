"""Run folders, snapshots and transcripts, in the state folder."""

import errno
import io
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from vulnhunt.formats.layout import METADATA, REPORT
from vulnhunt.formats.run import Run
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Manifest
from vulnhunt.source.snapshot import read_manifest, remove_snapshot
from vulnhunt.store.home import Home, newest_first, run_folder, run_number
from vulnhunt.store.interface import Full, StoreError
from vulnhunt.store.locks import ProcessLock
from vulnhunt.store.rows import Named, Status


def run_in(folder: Path) -> str | None:
    try:
        return msgspec.json.decode((folder / METADATA).read_bytes(), type=Named).run_id
    except (OSError, msgspec.DecodeError):
        return None


class Reader:
    def __init__(self, home: Home) -> None:
        self._home = home

    def names(self, status: Status) -> tuple[str, ...]:
        folder = self._folder(status)
        found = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
        return tuple(sorted(str(each.relative_to(folder)) for each in found if not each.match(".*.part")))

    def open(self, status: Status, path: str) -> BinaryIO | None:
        """Only the keeper writes to a run folder, and it makes no links, so a plain path stays inside it."""
        folder = self._folder(status)
        with suppress(OSError, ValueError):
            return None if {"", ".", ".."}.intersection(path.split("/")) else io.FileIO(folder / path)
        return None

    def _folder(self, status: Status) -> Path:
        """An earlier release gave the number of a removed folder to the next run."""
        if run_in(folder := Path(status.output_dir)) != status.run_id:
            raise FileNotFoundError(folder)
        return folder

    def kept_as(self, repo_folder: str) -> str:
        return repo_folder

    def run_folders(self, repo_folder: str) -> list[Path]:
        repository = self._home.runs / repo_folder
        return newest_first(repository, os.listdir(repository) if repository.is_dir() else [])

    def bring(self, folder: Path, only: Sequence[str] = ()) -> Path:
        return folder

    def bring_snapshot(self, run_id: str) -> Path:
        return self._home.snapshots / run_id

    def bring_transcripts(self, run_id: str) -> Path:
        return self._home.transcripts / run_id


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"Cannot write {error.filename2 or error.filename or 'to the state folder'}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Full(f"{what}: its disk is full ({error.strerror}).") from None
        raise StoreError(f"{what}: {error.strerror}.") from None


@writing()
def write(path: Path, content: bytes, *, durable: bool = True) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(4)}.part")  # its own name may be as long as a name can be
    try:
        with draft.open("wb") as stream:
            stream.write(content)
            stream.flush()
            if durable:
                os.fdatasync(stream.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise


class Writer:
    def __init__(self, home: Home, lock: ProcessLock, render: Callable[[Run], Mapping[str, bytes]]) -> None:
        self._home = home
        self._lock = lock
        self._render = render

    def share_snapshot(self, run_id: str) -> None:
        """It is where it belongs."""

    def sweep(self, snapshots_before: str, transcripts_before: str) -> None:
        """There is nothing but what `unclaimed` lists."""

    @writing()
    def allot(self, repo_folder: str, after: int, run: Run) -> str:
        repository = self._home.runs / repo_folder
        draft = repository / f".{run.metadata.run_id}"
        try:
            self.publish(str(draft), run)
            number = max(after, *map(run_number, os.listdir(repository)))
            while True:
                try:
                    return str(draft.rename(run_folder(repository, number := number + 1)))
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):  # another process took that one
                        raise
        finally:
            self.withdraw(str(draft))

    def withdraw(self, output_dir: str) -> None:
        shutil.rmtree(output_dir, ignore_errors=True)

    def publish(self, output_dir: str, run: Run) -> None:
        """The metadata goes last, so that a folder which says that the run has ended is whole."""
        files = self._render(run)
        for name in sorted(files, key=lambda name: name == METADATA):
            write(Path(output_dir, name), files[name])

    def keep(self, status: Status, artifacts: Mapping[str, bytes], transcripts: Mapping[str, str]) -> None:
        for path, content in artifacts.items():
            write(Path(status.output_dir, path), content)
        for agent_id, text in transcripts.items():
            file = self._home.transcripts / status.run_id / f"{agent_id}.txt"
            write(file, text.encode(errors="replace"), durable=False)

    @writing()
    def mask_transcripts(self, run_id: str, masker: Masker) -> None:
        for path in (self._home.transcripts / run_id).glob("*.txt"):
            if (masked := masker.text(text := path.read_bytes().decode(errors="replace"))) != text:
                write(path, masked.encode(), durable=False)

    def manifest(self, run_id: str) -> Manifest:
        return read_manifest(self._home.snapshots / run_id)

    @writing()
    def claim(self, run_ids: Iterable[str]) -> None:
        for run_id in run_ids:
            self._lock.claim(run_id)

    def release(self, run_id: str) -> None:
        self._lock.release(run_id)

    @writing()
    def unclaimed(self) -> set[str]:
        # In this order: a snapshot is claimed before it exists, and stays claimed until its run is stored.
        kept = {*os.listdir(self._home.snapshots), *os.listdir(self._home.transcripts)}
        return kept - self._lock.claimed()

    @writing()
    def discard_snapshot(self, run_id: str) -> None:
        with suppress(NotADirectoryError):
            remove_snapshot(self._home.snapshots / run_id)

    def discard_transcripts(self, run_id: str) -> None:
        shutil.rmtree(self._home.transcripts / run_id, ignore_errors=True)

    def discard_unaccepted(self, run_ids: set[str]) -> None:
        """Their folders would say "in progress" for ever."""
        for folder in self._home.runs.glob("*/*"):
            if folder.name[1:] in run_ids or (not (folder / REPORT).exists() and run_in(folder) in run_ids):
                self.withdraw(str(folder))
        for run_id in run_ids:
            self.discard_snapshot(run_id)
            self.discard_transcripts(run_id)
