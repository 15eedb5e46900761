"""Repositories for the fleet benchmark, cut from the Python source that is installed beside it."""

import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vulnhunt.source.purposes import classify

MARK = "# scripted lead"
_LEADS = 3
_SLACK = 1.1
_DEFINITION = re.compile(r"^ *def (\w+)\(.*\).*:$", re.M)


class File(NamedTuple):
    path: str
    text: str
    lines: int


def installed() -> list[Path]:
    return [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")]


def _files(roots: Sequence[Path], lines_max: int) -> Iterator[File]:
    """Only what an audit takes for code, and no content twice."""
    seen = set()
    for root in roots:
        for file in sorted(root.rglob("*.py")):
            path = file.relative_to(root).as_posix()
            if path.startswith("site-packages/") or classify(path, "")[1] != "code":
                continue
            text = file.read_text(errors="replace")
            if 0 < text.count("\n") <= lines_max and text not in seen and classify(path, text)[1] == "code":
                seen.add(text)
                yield File(path, text, text.count("\n"))


def _groups(files: Iterator[File], lines: int) -> Iterator[list[File]]:
    """Each file joins the first group that has room for it, so neighbours mostly stay together."""
    filling: list[list[File]] = []
    for file in files:
        group = next((each for each in filling if _size(each) + file.lines <= lines * _SLACK), None)
        if group is None:
            filling.append(group := [])
        group.append(file)
        if _size(group) >= lines:
            filling.remove(group)
            yield group


def _size(group: list[File]) -> int:
    return sum(file.lines for file in group)


def _marked(group: list[File]) -> dict[str, str] | None:
    """With a comment after the first line of a few functions, for the scripted model to report."""
    places = {found[1]: (file.path, found.end()) for file in group for found in _DEFINITION.finditer(file.text)}
    if len(places) < _LEADS:
        return None
    texts = {file.path: file.text for file in group}
    for path, end in sorted(list(places.values())[:: len(places) // _LEADS][:_LEADS], reverse=True):
        texts[path] = f"{texts[path][:end]}  {MARK}{texts[path][end:]}"
    return texts


def cut(roots: Sequence[Path], into: Path, count: int, lines: int) -> list[Path]:
    """Folders of at least `lines` lines that share no file, taken evenly from all that `roots` can fill."""
    groups = [texts for group in _groups(_files(roots, int(lines * _SLACK)), lines) if (texts := _marked(group))]
    if len(groups) < count:
        raise SystemExit(f"There is source for {len(groups)} targets, not {count}. Name more folders with --source.")
    folders = [into / f"target-{number:03}" for number in range(count)]
    for number, folder in enumerate(folders):
        for path, text in groups[number * len(groups) // count].items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
    return folders
