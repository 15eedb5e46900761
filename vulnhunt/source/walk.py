"""Copying a folder, or a commit, into a snapshot's tree."""

import os
import stat
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from anyio.from_thread import check_cancelled

from vulnhunt.source.access import Folder
from vulnhunt.source.git import Blob, Repository
from vulnhunt.source.tree import (
    COPY_BYTES_MAX,
    ENVIRONMENT,
    IGNORED,
    LINK,
    OUR_OWN,
    PACKAGES,
    PATH_BYTES_MAX,
    SPECIAL,
    SUBMODULE,
    Tree,
    obstacle,
)

GITLINK = 0o160000


def copy_commit(repository: Repository, blobs: Mapping[str, Blob], tree: Tree) -> None:
    wanted, links = [], []
    for path, blob in blobs.items():
        if blob.mode == GITLINK:
            tree.skip(f"{path}/", SUBMODULE)
        elif reason := LINK if stat.S_ISLNK(blob.mode) else obstacle(path, blob.size):
            tree.skip(path, reason, blob.size)
            links += [path] * (reason == LINK and blob.size <= PATH_BYTES_MAX)
        else:
            wanted.append(path)
    tree.admit(len(wanted), sum(blobs[path].size for path in wanted))
    for path, data in zip(wanted, repository.contents([blobs[path].oid for path in wanted]), strict=True):
        tree.add(path, data, blobs[path].mode)
    for path, data in zip(links, repository.contents([blobs[path].oid for path in links]), strict=True):
        tree.links[path] = os.fsdecode(data)


class Walk:
    """Goes level by level, to ask git what is ignored once a level, and never about an ignored folder's inside."""

    def __init__(
        self, root: Folder, tree: Tree, repository: Repository | None, tracked: Mapping[str, int], exclude: list[Path]
    ) -> None:
        self.root, self.tree, self.repository, self.tracked = root, tree, repository, tracked
        self.met: set[str] = set()
        self._tracked_folders: set[str] = set()
        for path in tracked:
            while (path := path.rpartition("/")[0]) and path not in self._tracked_folders:
                self._tracked_folders.add(path)
        self._excluded = set()
        for folder in exclude:
            with suppress(OSError):
                self._excluded.add((folder.stat().st_dev, folder.stat().st_ino))

    def copy(self) -> None:
        level = [""]
        while level:
            entries = {path: status for folder in level for path, status in self._list(folder).items()}
            unknown = [path for path in entries if not self._is_tracked(path) and not obstacle(path)]
            ignored = self.repository.ignored(unknown) if self.repository else set()
            level, files = [], defaultdict(list)
            for path, status in entries.items():
                check_cancelled()
                is_folder = stat.S_ISDIR(status.st_mode)
                if reason := IGNORED if path in ignored else self._reason(path, status):
                    self.tree.skip(path + "/" * is_folder, reason, 0 if is_folder else status.st_size)
                elif is_folder:
                    level.append(path)
                else:
                    files[path.rpartition("/")[0]].append(path)
            for folder, paths in files.items():
                self._copy_files(folder, paths)
        for path, mode in self.tracked.items():
            if mode == 0 and path not in self.met:
                self.tree.skip(path, "left out of this sparse checkout")

    def _is_tracked(self, path: str) -> bool:
        return path in self.tracked or path in self._tracked_folders

    def _list(self, path: str) -> dict[str, os.stat_result]:
        check_cancelled()
        start, entries = f"{path}/" if path else "", {}
        try:
            with self.root.folder(path) as folder:
                names = folder.names()
                self.tree.admit(len(self.met) // 2 + len(names), 0)
                for name in names:
                    with suppress(FileNotFoundError):
                        entries[start + name] = folder.status(name)
                rules = folder.read(".gitignore") if ".gitignore" in names else None
        except OSError as error:
            if not path:
                raise
            self.tree.skip(start, f"unreadable: {error.strerror}")
            return {}
        self.tree.make_folder(path)  # an empty one too: a program may expect its uploads folder
        self.met.update(entries)
        if self.repository:
            if rules:
                self.repository.learn_ignores(self.repository.prefix + path, rules)
            for inner, status in entries.items():
                if stat.S_ISDIR(status.st_mode) and not self._is_tracked(inner) and not obstacle(inner):
                    self.repository.learn_ignores(self.repository.prefix + inner, None)
        return entries

    def _reason(self, path: str, status: os.stat_result) -> str | None:
        if stat.S_ISLNK(status.st_mode):
            parent, _, name = path.rpartition("/")
            with suppress(OSError), self.root.folder(parent) as folder:
                self.tree.watch(path, destination := folder.link(name))
                self.tree.links[path] = os.fsdecode(destination)
            return LINK
        if reason := obstacle(path, status.st_size if stat.S_ISREG(status.st_mode) else 0):
            return reason
        if not stat.S_ISDIR(status.st_mode):
            return None if stat.S_ISREG(status.st_mode) else SPECIAL
        if (status.st_dev, status.st_ino) in self._excluded:
            return OUR_OWN
        if path in self._tracked_folders:
            return None
        if self.tracked.get(path) == GITLINK or self.root.holds(f"{path}/.git"):
            return SUBMODULE
        if path.rpartition("/")[2] == "node_modules":
            return PACKAGES
        if self.root.holds(f"{path}/conda-meta") or (
            self.root.holds(f"{path}/pyvenv.cfg") and any(self.root.holds(f"{path}/{lib}") for lib in ("lib", "Lib"))
        ):
            return ENVIRONMENT
        return None

    def _copy_files(self, parent: str, paths: list[str]) -> None:
        for path in paths:
            check_cancelled()
            try:
                with self.root.folder(parent) as folder, folder.open(path.rpartition("/")[2]) as file:
                    status = os.fstat(file.fileno())
                    data = file.read(min(status.st_size, COPY_BYTES_MAX + 1))
            except OSError as error:
                self.tree.skip(path, f"unreadable: {error.strerror}")
                continue
            if reason := obstacle(path, len(data)):
                self.tree.skip(path, reason, status.st_size)
                continue
            self.tree.add(path, data, status.st_mode)
