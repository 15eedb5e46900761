"""How a snapshot differs from a commit."""

import hashlib
import re
import stat
from collections.abc import Mapping

from vulnhunt.errors import InputError
from vulnhunt.method.target.survey import Diff, Range
from vulnhunt.source.git import Blob, Repository
from vulnhunt.source.text import decode, read_text
from vulnhunt.source.tree import TEXT_BYTES_MAX, Tree, shown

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
    readable = sorted(path for path in changed if path in tree.files and not tree.files[path].skipped)
    edited = [
        path
        for path in readable
        if path in before and stat.S_ISREG(before[path].mode) and before[path].size <= TEXT_BYTES_MAX
    ]
    ranges = [Range(path, 1, tree.files[path].lines) for path in set(readable) - set(edited)]
    # Git compares our decoded text under numbers for names: its lines are then ours, and no attribute applies.
    old, new = repository.work.parent / "old", repository.work.parent / "new"
    old.mkdir()
    new.mkdir()
    hashes = dict.fromkeys(readable, "")
    for number, data in enumerate(repository.contents([before[path].oid for path in edited])):
        hashes[edited[number]] = hashlib.sha256(data).hexdigest()
        (old / str(number)).write_bytes(decode(data).encode())
        (new / str(number)).write_bytes(read_text(tree.root / edited[number]).encode())
    output = repository.run("diff", "--no-index", "--no-renames", "--text", "-U0", "../old", "../new", accept=(0, 1))
    path = ""
    for index, start, length in _HEADER.findall(output):
        if index:
            path = edited[int(index)]
        else:
            first, count = int(start), int(length or 1)
            last = first + count - 1 if count else first + 1
            ranges.append(Range(path, max(first, 1), min(last, tree.files[path].lines)))
    emptied = {path for path in edited if not tree.files[path].lines and before[path].size}
    return Diff(
        base=base,
        changed=tuple(sorted(found for found in ranges if found.lines > 0)),
        deleted=tuple(sorted(map(shown, deleted | emptied))),
        skipped=tuple(sorted(map(shown, changed - set(readable)))),
        before=tuple(hashes.items()),
    )
