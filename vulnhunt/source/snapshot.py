"""Copy a target once. Every agent and container sees only the copy."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
from anyio.lowlevel import RunVar

from vulnhunt.errors import InputError
from vulnhunt.formats.run import SourceRef
from vulnhunt.method.target.survey import Diff, Manifest, TargetFile
from vulnhunt.source.access import Reader, open_folder
from vulnhunt.source.changes import Hashes, describe, parse_diff
from vulnhunt.source.git import Repository, find_repository
from vulnhunt.source.imports import Location
from vulnhunt.source.integrity import Damaged
from vulnhunt.source.production import by_use
from vulnhunt.source.skipped import with_links_judged
from vulnhunt.source.tree import NOT_SOURCE, Tree, shown
from vulnhunt.source.urls import is_git_url, parse_git_url, without_credentials
from vulnhunt.source.walk import GITLINK, Walk, copy_commit

FORMAT_VERSION = 1
_FOLDER_NAMES_MAX = 4
_THREADS = 4
# Slow hosts have threads of their own, so that they hold up no local folder.
_copying: RunVar[anyio.CapacityLimiter] = RunVar("copying threads")
_cloning: RunVar[anyio.CapacityLimiter] = RunVar("cloning threads")


class _Stored(msgspec.Struct, frozen=True):
    format_version: int
    manifest: msgspec.Raw
    sha256: str = ""  # of `manifest`, where the release that wrote it gave one


def _limiter(threads: RunVar[anyio.CapacityLimiter]) -> anyio.CapacityLimiter:
    if (limiter := threads.get(None)) is None:
        threads.set(limiter := anyio.CapacityLimiter(_THREADS))
    return limiter


async def take_snapshot(
    target: str,
    folder: Path,
    *,
    ref: str | None = None,
    diff: str | None = None,
    reader: Reader | None = None,
    exclude: tuple[Path, ...] = (),
    then: Callable[[Manifest, Repository | None], None] = lambda manifest, repository: None,
) -> Manifest:
    """Write `folder/tree` and `folder/manifest.json`; `folder` must be new or empty.

    `then` is called in the copying thread, while the repository can still be read.
    On `InputError` or a cancellation nothing is left. A full disk is an `InputError` caused by its `OSError`.
    """
    base, head = parse_diff(diff) if diff is not None else (None, None)
    if head and ref and head not in ("HEAD", ref):
        raise InputError("--ref and the HEAD of --diff BASE..HEAD both name the commit to audit. Give only one.")
    for name in (ref, base, head):
        if name is not None and (not 0 < len(name) <= 1024 or name[0] in "-:^" or not name.isprintable()):
            raise InputError(f"{name[:100]!r} is not the name of a commit, branch or tag.")
    written: list[Path] = []

    def take() -> Manifest:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(f"The snapshot's folder {str(folder)!r} is not empty.")
        written.append(folder)
        with tempfile.TemporaryDirectory(dir=folder.absolute()) as scratch:
            manifest, repository = _take(
                target, Tree(folder / "tree"), Path(scratch), ref or head, base, reader, [*exclude, folder]
            )
            manifest = msgspec.structs.replace(manifest, folder=_last_names(target))
            manifest = by_use(manifest, Location(folder / "tree", manifest.folder))
            then(manifest, repository)
        write_manifest(folder, manifest)
        return manifest

    try:
        manifest = await anyio.to_thread.run_sync(take, limiter=_limiter(_cloning if is_git_url(target) else _copying))
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException as error:
        if written:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(remove_snapshot, folder)
        if isinstance(error, OSError):
            raise InputError(f"Cannot copy {without_credentials(target)!r}: {error.strerror}.") from error
        raise
    return manifest


def _last_names(target: str) -> str:
    path = (
        parse_git_url(target).path.rstrip("/").removesuffix(".git") if is_git_url(target) else os.path.realpath(target)
    )
    return "/".join(shown(name) for name in path.split("/")[-_FOLDER_NAMES_MAX:] if name)


def _real_folder(target: str, reader: Reader | None) -> str:
    try:
        if not target or "\0" in target:
            raise FileNotFoundError
        with open_folder(path := os.path.realpath(target), reader) as folder:
            folder.names()
    except OSError as error:
        if reader is None and error.errno == errno.ENOTDIR:
            raise InputError(f"{target!r} is not a folder. Give its folder, and name a file with --scope.") from None
        raise InputError(f"The target {target!r} does not exist, or is not a folder that you can read.") from None
    return path


def _take(
    target: str,
    tree: Tree,
    scratch: Path,
    ref: str | None,
    base: str | None,
    reader: Reader | None,
    exclude: list[Path],
) -> tuple[Manifest, Repository | None]:
    url = parse_git_url(target) if is_git_url(target) else None
    if url and url.scheme != "file":
        clone = Repository(scratch)
        clone.clone(url, ref, with_history=base is not None)
        return _of_commit(clone, tree, ref or "HEAD", base), clone
    path = _real_folder(url.path if url else target, reader)
    repository = find_repository(path, scratch, reader, bare_too=bool(url or ref))
    if repository and (url or ref):
        return _of_commit(repository, tree, ref or "HEAD", base), repository
    tracked = repository.tracked() if repository else {}
    if repository and repository.prefix and not tracked and repository.ignored(["."]):
        repository = None  # the work tree around it disowns it, as it does an unpacked download
    if not repository and (url or ref or base):
        raise InputError(f"{target!r} is not in a git repository, which a git URL, --ref and --diff need.")
    commit = repository.find_commit("HEAD") if repository else None
    start = (
        repository
        and base
        and repository.merge_base(repository.commit(base, "--diff"), commit or repository.commit("HEAD", "--diff"))
    )
    hashes = Hashes(commit or "")
    if commit:
        tree.watch = hashes.add
    with open_folder(path, reader) as root:
        walk = Walk(root, tree, repository, tracked, exclude)
        walk.copy()
    if not repository or not commit:
        return _manifest(tree, repository, None, bool(repository), None), repository

    def gone(paths: set[str]) -> set[str]:
        unseen = tuple(name for name in tree.files if name.endswith("/"))
        return {name for name in paths - walk.met if tracked.get(name) != 0 and not name.startswith(unseen)}

    now = repository.blobs(commit)
    changes = None
    if start:
        before = repository.blobs(start)
        uncopied = {name for name in now.keys() - hashes.by_path.keys() if now[name] != before.get(name)}
        left_out = {file.path.rstrip("/") for file in tree.files.values() if file.skipped not in (None, *NOT_SOURCE)}
        uncommitted = left_out - now.keys() - hashes.by_path.keys()  # such as a nested repository
        changed = hashes.differing(before) | (uncopied - gone(uncopied)) | uncommitted
        changes = describe(repository, tree, start, before, changed, gone(set(before)))
    dirty = bool(hashes.differing(now) or gone({name for name, blob in now.items() if blob.mode != GITLINK}))
    return _manifest(tree, repository, commit, dirty, changes), repository


def _of_commit(repository: Repository, tree: Tree, ref: str, base: str | None) -> Manifest:
    commit = repository.commit(ref, "The commit to audit")
    start = base and repository.merge_base(repository.commit(base, "--diff"), commit)
    now = repository.blobs(commit)
    if repository.prefix and not now:
        raise InputError(f"{ref!r} has no folder {shown(repository.prefix)!r}.")
    copy_commit(repository, now, tree)
    changes = None
    if start:
        before = repository.blobs(start)
        changed = {path for path, blob in now.items() if blob != before.get(path)}
        changes = describe(repository, tree, start, before, changed, before.keys() - now.keys())
    return _manifest(tree, repository, commit, False, changes)


def _manifest(
    tree: Tree, repository: Repository | None, commit: str | None, dirty: bool, diff: Diff | None
) -> Manifest:
    remote, prefix = (repository.remote, repository.prefix) if repository else (None, "")
    files = tuple(with_links_judged(tree))
    source_ref = SourceRef(
        snapshot=name_of(files),
        commit=commit,
        dirty=dirty,
        remote=remote and remote.encode(errors="replace").decode(),
        prefix=prefix.encode(errors="replace").decode(),
    )
    ancestors = repository.first_parents(diff.base if diff else commit) if repository and commit else ()
    return Manifest(source_ref=source_ref, files=files, diff=diff, ancestors=ancestors)


def name_of(files: Iterable[TargetFile]) -> str:
    """A snapshot's, from every path and content."""
    listed = "".join(f"{file.path}\0{file.sha256}\0" for file in files if file.sha256)
    return hashlib.sha256(listed.encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """It blocks: call it in a thread."""
    encoded = msgspec.json.encode(manifest)
    stored = _Stored(FORMAT_VERSION, msgspec.Raw(encoded), hashlib.sha256(encoded).hexdigest())
    (folder / "manifest.json").write_bytes(msgspec.json.encode(stored))


def read_manifest(folder: Path) -> Manifest:
    """It blocks: call it in a thread."""
    try:
        stored = msgspec.json.decode((folder / "manifest.json").read_bytes(), type=_Stored)
        if stored.format_version != FORMAT_VERSION:
            raise InputError(f"The snapshot in {str(folder)!r} is from another version of vulnhunt. Audit again.")
        if stored.sha256 not in ("", hashlib.sha256(stored.manifest).hexdigest()):
            raise msgspec.DecodeError
        return msgspec.json.decode(stored.manifest, type=Manifest)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Damaged(f"The snapshot in {str(folder)!r} is gone or damaged. Audit the target again.") from error


def remove_snapshot(folder: Path) -> None:
    """It blocks: call it in a thread. A snapshot that is already gone is no error."""
    with suppress(FileNotFoundError):
        (folder / "manifest.json").unlink()  # first, so that half a tree never passes for a snapshot
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


async def is_git_ignored(target: str | Path, path: str | Path) -> bool:
    """Whether the work tree of `target` ignores the folder `path`, which need not exist. Relative means to `target`."""

    def ask() -> bool:
        real = _real_folder(str(target), None)
        inside = Path(os.path.realpath(os.path.join(real, path)))
        if not inside.parent.is_relative_to(real):
            return False
        relative = inside.relative_to(real)
        with tempfile.TemporaryDirectory() as scratch, open_folder(real, None) as root:
            if not (repository := find_repository(real, Path(scratch), None, bare_too=False)):
                return False
            for above in reversed(relative.parents):
                repository.learn_ignores(f"{repository.prefix}{above}", root.read(f"{above}/.gitignore"))
            repository.learn_ignores(f"{repository.prefix}{relative}", None)
            return bool(repository.ignored([str(relative)]))

    return await anyio.to_thread.run_sync(ask, limiter=_limiter(_copying))
