"""Whether a run's excerpts are what its snapshot holds."""

import hashlib
from collections.abc import Iterator

from vulnhunt.formats.layout import DETAILS, FILES
from vulnhunt.formats.run import Run
from vulnhunt.formats.shapes import quoted
from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.masking import MASK
from vulnhunt.reports.access import Folder, FolderError
from vulnhunt.source.text import decode, split_lines

_CUT = "…"


def excerpt_errors(run: Run, snapshot: Folder) -> Iterator[str]:
    by_file = grouped((excerpt.file, excerpt) for detail in run.details for excerpt in detail.excerpts)
    hashes = {file.path: file.sha256 for file in run.files}
    for path, excerpts in by_file.items():
        try:
            content = snapshot.read(path)
        except FolderError as error:
            yield f"the snapshot: {error}"
            continue
        if hashlib.sha256(content).hexdigest() != hashes.get(path):
            yield f"{FILES}: the hash of {quoted(path)} is not that of the file in {snapshot.path}"
        lines = split_lines(decode(content))
        wrong = {
            number
            for excerpt in excerpts
            for number, shown in enumerate(excerpt.lines, excerpt.first)
            if not (0 < number <= len(lines) and _stands_for(shown, lines[number - 1]))
        }
        if wrong:
            yield f"{DETAILS}: the excerpt of line {min(wrong)} of {quoted(path)} is not what the snapshot holds"


def _stands_for(shown: str, line: str) -> bool:
    """Whether masking and cutting `line` could give `shown`."""
    if shown == line:
        return True
    if shown.endswith(_CUT):
        # What was cut off matches anything, as a mask does, and the cut may have gone through a mask.
        kept = shown.removesuffix(_CUT)
        start = kept.rfind("[")
        shown = (kept[:start] if start >= 0 and MASK.startswith(kept[start:]) else kept) + MASK
    head, *pieces = shown.split(MASK)
    if not pieces or not line.startswith(head):
        return False
    position = len(head)
    for piece in pieces[:-1]:
        if (found := line.find(piece, position)) < 0:
            return False
        position = found + len(piece)
    return line[position:].endswith(pieces[-1])
