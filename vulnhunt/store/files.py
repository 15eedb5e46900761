"""The files of the state folder. Its methods block, and only the keeper calls those that write."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from vulnhunt.formats.run import Run
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Manifest
from vulnhunt.source.snapshot import read_manifest, remove_snapshot
from vulnhunt.store.interface import Full, Unwritable

METADATA = "run-metadata.json"


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        what = f"Cannot write {error.filename or 'to the state folder'}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Full(f"{what}: its disk is full ({error.strerror}).") from None
        raise Unwritable(f"{what}: {error.strerror}.") from None


class Folders:
    def __init__(self, home: Path, render: Callable[[Run], Mapping[str, bytes]]) -> None:
        self.home = home
        self._render = render

    def snapshot(self, run_id: str) -> Path:
        return self.home / "snapshots" / run_id

    def transcripts(self, run_id: str) -> Path:
        return self.home / "transcripts" / run_id

    def mask_transcripts(self, run_id: str, masker: Masker) -> None:
        with _writing():
            for path in self.transcripts(run_id).glob("*.txt"):
                if (masked := masker.text(text := path.read_bytes().decode())) != text:
                    self.write({path: masked.encode()}, durable=False)

    def manifest(self, run_id: str) -> Manifest:
        return read_manifest(self.snapshot(run_id))

    def discard_snapshot(self, run_id: str) -> None:
        remove_snapshot(self.snapshot(run_id))

    def allot(self, repo_folder: str, run: Run) -> Path:
        """The repository's next run folder, also when another process wants one too. It appears with its metadata."""
        parent = self.home / "runs" / repo_folder
        draft = parent / f".{run.metadata.run_id}"
        try:
            self.publish(draft, run)
            with _writing():
                taken = (name.removeprefix("run-") for name in os.listdir(parent))
                for number in count(max((int(each) for each in taken if each.isdecimal()), default=0) + 1):
                    try:
                        folder = draft.rename(parent / f"run-{number}")
                        break
                    except OSError as error:
                        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                            raise
        except Unwritable:
            self.withdraw(draft)
            raise
        return folder

    def withdraw(self, folder: Path) -> None:
        """Remove the folder of a run that was never accepted."""
        shutil.rmtree(folder, ignore_errors=True)

    def publish(self, folder: Path, run: Run) -> None:
        """The metadata goes last, so that a folder which says that the run has ended is whole."""
        files = self._render(run)
        self.write({folder / name: files[name] for name in sorted(files, key=lambda name: name == METADATA)})

    def write(self, files: Mapping[Path, bytes], *, durable: bool = True) -> None:
        """Each file appears whole or not at all."""
        with _writing():
            for path, content in files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = path.with_name(f".{path.name}.part")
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
