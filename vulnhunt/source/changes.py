"""How a snapshot differs from a commit."""

import hashlib
import posixpath
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from vulnhunt.errors import InputError
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Diff, Range
from vulnhunt.source.git import Blob, Repository
from vulnhunt.source.text import read_text
from vulnhunt.source.tree import TEXT_BYTES_MAX, Tree, obstacle, shown

BASE = "base"
_CONFIGURES_IMPORTS = re.compile(r"(^|/)([jt]sconfig[\w.-]*\.json|package\.json|go\.mod)$")
_DOTTED = re.compile(r"(?<![\w.])\w+(?:\.\w+){1,12}")
_RENAME = re.compile(rb"^R\d+\t\.\./old/(\d+)\t\.\./new/(\d+)$", re.MULTILINE)
_HEADER = re.compile(rb"^diff --git a/\.\./old/(\d+) |^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


def parse_diff(diff: str) -> tuple[str, str | None]:
    base, *head = re.split(r"\.{2,3}", diff)
    if not base or len(head) > 1:
        raise InputError(f"--diff takes BASE or BASE..HEAD, as in origin/main..HEAD, not {diff[:100]!r}.")
    return base, (head[0] or "HEAD") if head else None


class Hashes:
    """The git object ids that each copied file could have, since a checkout may have changed its line endings."""

    def __init__(self, commit: str) -> None:
        self._algorithm = "sha1" if len(commit) == 40 else "sha256"
        self.by_path: dict[str, set[str]] = {}

    def add(self, path: str, data: bytes) -> None:
        self.by_path[path] = {
            hashlib.new(self._algorithm, b"blob %d\0" % len(form) + form, usedforsecurity=False).hexdigest()
            for form in {data, data.replace(b"\r\n", b"\n")}
        }

    def differing(self, blobs: Mapping[str, Blob]) -> set[str]:
        return {path for path, oids in self.by_path.items() if path not in blobs or blobs[path].oid not in oids}


def describe(
    repository: Repository, tree: Tree, base: str, before: Mapping[str, Blob], changed: set[str], deleted: set[str]
) -> Diff:
    """Also writes the base's version of each changed file into the snapshot's folder `BASE`."""
    readable = sorted(path for path in changed if path in tree.files and not tree.files[path].skipped)
    old = _base_tree(repository, tree, before, {*readable, *deleted})
    had = {path for path, file in old.files.items() if not file.skipped}
    edited, new = [path for path in readable if path in had], [path for path in readable if path not in had]

    def texts(root: Path, paths: Iterable[str]) -> Iterator[str]:
        return (read_text(root / path) for path in paths)

    def differing(pairs: Sequence[tuple[str, str]], reworded: Callable[[str], str] = str) -> Iterator[Range]:
        was, now = texts(old.root, (path for path, _ in pairs)), texts(tree.root, (path for _, path in pairs))
        path = ""
        for index, start, length in _HEADER.findall(_compare(repository, map(reworded, was), map(reworded, now))):
            if index:
                path = pairs[int(index)][1]
            else:
                first, count = int(start), int(length or 1)
                last = first + count - 1 if count else first + 1
                yield Range(path, max(first, 1), min(last, tree.files[path].lines))

    in_place = [(path, path) for path in edited]
    ranges = [*(Range(path, 1, tree.files[path].lines) for path in new), *differing(in_place)]
    gone, renames, moved = sorted(deleted & had), [], list[Range]()
    if gone and new:
        alike = _compare(repository, texts(old.root, gone), texts(tree.root, new), first_new=len(gone))
        renames = [(gone[int(was)], new[int(now) - len(gone)]) for was, now in _RENAME.findall(alike)]
    if renames:
        known = {path for _, path in (*in_place, *renames)}
        still = Lines(differing([*in_place, *renames], _without_names_of(renames)))
        moved += still.lacks(each for each in ranges if each.path in known and each.lines > 0)
    emptied = {path for path in edited if not tree.files[path].lines and before[path].size}
    known_before = (*readable, *(path for path, _ in renames))
    return Diff(
        base=base,
        changed=tuple(sorted(found for found in ranges if found.lines > 0)),
        deleted=tuple(sorted(map(shown, deleted | emptied))),
        skipped=tuple(sorted(map(shown, changed - set(readable)))),
        before=tuple((path, old.files[path].sha256 if path in old.files else "") for path in known_before),
        moved=tuple(sorted(moved)),
        kept=tuple(old.files.values()),
    )


def _base_tree(repository: Repository, tree: Tree, before: Mapping[str, Blob], paths: set[str]) -> Tree:
    wanted = [
        path
        for path, blob in before.items()
        if (path in paths or _CONFIGURES_IMPORTS.search(path))
        and stat.S_ISREG(blob.mode)
        and blob.size <= TEXT_BYTES_MAX
        and not obstacle(path)
        and (path in paths or path in tree.files)
    ]
    old = Tree(tree.root.parent / BASE)
    for path, data in zip(wanted, repository.contents([before[path].oid for path in wanted]), strict=True):
        old.add(path, data, 0)
    return old


def _compare(repository: Repository, old: Iterable[str], new: Iterable[str], first_new: int = 0) -> bytes:
    """Git compares our decoded text under numbers for names: its lines are then ours, and no attribute applies.

    Where the two sides share no number, it says which texts are alike instead.
    """
    for side, texts, first in (("old", old, 0), ("new", new, first_new)):
        shutil.rmtree(folder := repository.work.parent / side, ignore_errors=True)
        folder.mkdir()
        for number, text in enumerate(texts, first):
            (folder / str(number)).write_bytes(text.encode())
    how = ("--find-renames=30%", "--name-status") if first_new else ("--no-renames", "-U0")
    return repository.run("diff", "--no-index", "--text", *how, "../old", "../new", accept=(0, 1))


def _without_names_of(renames: Sequence[tuple[str, str]]) -> Callable[[str], str]:
    """Makes `old.run()` and `package.new.run()` read alike, where the one module became the other."""
    numbers: dict[str, int] = {}
    for number, paths in enumerate(renames):
        for path in paths:
            names = [name for name in posixpath.splitext(path)[0].split("/") if name not in ("__init__", "index")]
            numbers |= {".".join(names[start:]): number for start in range(len(names))}

    def reworded(found: re.Match[str]) -> str:
        names = found[0].split(".")
        starts = ((".".join(names[:end]), ".".join(names[end:])) for end in range(len(names) - 1, 0, -1))
        return next((f"{numbers[start]}.{rest}" for start, rest in starts if start in numbers), found[0])

    return lambda text: _DOTTED.sub(reworded, text)
