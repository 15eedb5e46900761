"""Edits to a snapshot's files, as a copy of the snapshot and as a file for `git apply`. All of it blocks.

Edits are made to the text that an agent is shown. Every line that they leave keeps its bytes.
"""

import codecs
import hashlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from pathlib import Path

from msgspec.structs import replace

from vulnhunt.formats.run import SourceRef
from vulnhunt.formats.terms import visible
from vulnhunt.method.contract.fixing import Edit
from vulnhunt.method.target.survey import Manifest
from vulnhunt.source.interface import SourceError
from vulnhunt.source.snapshot import name_of, write_manifest
from vulnhunt.source.text import decode, wide_encoding

LINES_MAX = 300  # removed and added

_HIDDEN = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\ud800-\udfff]")


class Change:
    """Of one file. Raises `SourceError`."""

    def __init__(self, path: str, before: bytes, edits: Sequence[Edit]) -> None:
        if wide_encoding(before) or b"\0" in before:
            raise SourceError(f"{visible(path)} is in an encoding that git takes for binary, so it cannot be patched.")
        self.path, self.before = path, before
        text = was = decode(before)
        for edit in edits:
            old, new = (each.replace("\r\n", "\n") for each in (edit.old, edit.new))
            if (times := text.count(old)) != 1:
                advice = "Add a line around it." if times else "Copy it exactly, with its indentation."
                raise SourceError(f"{visible(path)} holds {old[:200]!r} {times} times, and must hold it once. {advice}")
            if hidden := set(_HIDDEN.findall(new)) - set(old):
                raise SourceError(f"The new text holds the hidden character {min(hidden)!a}. Write it as an escape.")
            text = text.replace(old, new)
        self._old, self._new = (re.findall(r".*\n|.+", each) for each in (was, text))
        self._steps = SequenceMatcher(None, self._old, self._new).get_opcodes()
        self.lines = sum(i2 - i1 + j2 - j1 for tag, i1, i2, j1, j2 in self._steps if tag != "equal")
        self.starts = [j1 + 1 for tag, _, _, j1, _ in self._steps if tag != "equal"]  # of what is new
        self.after = b"".join(self._bytes())

    def _bytes(self) -> Iterator[bytes]:
        if self.before.startswith(codecs.BOM_UTF8):
            yield codecs.BOM_UTF8
        raw = self.before.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        is_utf8 = self.before.decode(errors="ignore").encode() == self.before
        for tag, i1, i2, j1, j2 in self._steps:
            if tag == "equal":
                yield from raw[i1:i2]
                continue
            endings = (line[len(line.rstrip(b"\r\n")) :] for line in (*raw[i1 : i1 + 1], *raw[max(0, i1 - 1) : i1]))
            text = "".join(self._new[j1:j2])
            if not (is_utf8 or text.isascii()):
                raise SourceError(f"{visible(self.path)} is not UTF-8, so the lines that change must be plain ASCII.")
            yield text.encode().replace(b"\n", next(filter(None, endings), b"\n"))

    def successor(self, line: int) -> tuple[int, str, tuple[str, ...] | None]:
        """Where this line or the likest of its replacements is now, its old text, and all of them (None: it stands)."""
        tag, i1, _, j1, j2 = next((step for step in self._steps if step[1] < line <= step[2]), self._steps[-1])
        old = "".join(self._old[line - 1 : line])
        if tag == "equal":
            return j1 + line - i1, old, None
        likest = max(
            range(j1, j2), key=lambda at: SequenceMatcher(None, old[:500], self._new[at][:500]).ratio(), default=j1
        )
        return likest + 1, old, tuple(self._new[j1:j2])

    def hunks(self) -> Iterator[bytes]:
        old, new = (re.findall(rb".*\n|.+", each) for each in (self.before, self.after))
        for group in SequenceMatcher(None, old, new).get_grouped_opcodes():
            spans = (group[0][1], group[-1][2]), (group[0][3], group[-1][4])
            yield b"@@ -%b +%b @@\n" % tuple(b"%d,%d" % (first + (last > first), last - first) for first, last in spans)
            for tag, i1, i2, j1, j2 in group:
                sides = [(b" ", old[i1:i2])] if tag == "equal" else [(b"-", old[i1:i2]), (b"+", new[j1:j2])]
                for sign, line in ((sign, line) for sign, lines in sides for line in lines):
                    yield sign + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")


def changes_of(root: Path, edits: Sequence[Edit]) -> dict[str, Change]:
    """The edits' paths must be the snapshot's own. Raises `SourceError`."""
    paths = sorted({edit.path for edit in edits})
    made = (Change(path, (root / path).read_bytes(), [each for each in edits if each.path == path]) for path in paths)
    if not (changes := {each.path: each for each in made if each.lines}):
        raise SourceError("The edits change nothing.")
    if (lines := sum(each.lines for each in changes.values())) > LINES_MAX:
        raise SourceError(f"The patch removes and adds {lines:,} lines, and the limit is {LINES_MAX}.")
    return changes


def as_diff(changes: Mapping[str, Change], source: SourceRef) -> bytes:
    """Its paths are from the repository's root, or from the target if that has none."""
    parts = []
    for path, change in changes.items():
        old, new = (_quoted(f"{side}/{source.prefix}{path}") for side in "ab")
        # Without this line, git takes paths from the working folder, even below a repository that ignores it.
        if source.commit or source.prefix:
            parts.append(b"diff --git %b %b\n" % (old, new))
        parts += [b"--- %b\n+++ %b\n" % (old, new), *change.hunks()]
    return b"".join(parts)


def _quoted(name: str) -> bytes:
    if re.fullmatch(r"[\w./@+-]+", name, re.ASCII):
        return name.encode()
    return b'"%b"' % re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name.encode())


def copy_snapshot(root: Path, manifest: Manifest, folder: Path, changes: Mapping[str, Change]) -> None:
    """A snapshot in the new `folder`, with these changes. What stays the same is linked where it can be."""

    def copy(original: str, made: str) -> None:
        if change := changes.get(os.path.relpath(original, root)):
            Path(made).write_bytes(change.after)
            shutil.copymode(original, made)
            return
        try:
            os.link(original, made)
        except OSError:
            shutil.copy(original, made)

    shutil.copytree(root, folder / "tree", copy_function=copy)
    files = list(manifest.files)
    for at, file in enumerate(files):
        if change := changes.get(file.path):
            digest, lines = hashlib.sha256(change.after).hexdigest(), len(change.after.splitlines())
            files[at] = replace(file, sha256=digest, size=len(change.after), lines=lines)
    source_ref = replace(manifest.source_ref, snapshot=name_of(files))
    write_manifest(folder, replace(manifest, source_ref=source_ref, files=tuple(files), diff=None))
