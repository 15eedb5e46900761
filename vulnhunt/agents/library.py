"""Reads attack classes from Markdown: the packaged files, and operators' own in the same format."""

import codecs
import difflib
import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from vulnhunt.errors import InputError
from vulnhunt.method.target.classes import COMPANION_BLOCKS, ORDINARY, AttackClass, Domain, Library
from vulnhunt.source.access import read_bytes

FILE_BYTES_MAX = 256 << 10
SECTION_CHARS_MAX = 8000
NAME_CHARS_MAX = 120

_PACKAGED = Path(__file__).with_name("classes")
_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}\.md", re.IGNORECASE)
_HEADING = re.compile(r" {0,3}(#{1,2})\s+(\S.*)")
_FENCE = re.compile(r" {0,3}(```|~~~)")
_CWE_LINE = re.compile(r"[\s*_-]*CWEs?[\s*_]*:[*_]*(.*)", re.IGNORECASE)
_CWE = re.compile(r"(?:CWE-?)?([1-9][0-9]{0,3})\.?", re.IGNORECASE)
_BLOCKS = {name.casefold(): name for name in COMPANION_BLOCKS}


def load_library(extra: Sequence[Path] = ()) -> Library:
    """The packaged classes, then one more companion domain for each of the operator's files."""
    domains = list(_packaged())
    for path in extra:
        domain = _read(path)
        _refuse_clashes(path, domain, domains)
        domains.append(domain)
    return Library(tuple(domains))


@functools.cache
def _packaged() -> tuple[Domain, ...]:
    return tuple(map(_read, sorted(_PACKAGED.glob("*.md"), key=lambda path: (path.name != ORDINARY, path.name))))


def _refuse_clashes(path: Path, domain: Domain, known: Sequence[Domain]) -> None:
    if any(domain.file.casefold() == other.file.casefold() for other in known):
        raise InputError(f"class file {path}: there is already a domain named {domain.file}. Rename the file.")
    # Agents name a class without its file, so a name must mean one class in the whole library.
    taken = {each.name.casefold(): other.file for other in known for each in other.classes}
    for each in domain.classes:
        if file := taken.get(each.name.casefold()):
            raise InputError(f"class file {path}: {file} already has a class named {each.name!r}. Choose another name.")


def _read(path: Path) -> Domain:
    if not _FILE_NAME.fullmatch(path.name):
        raise InputError(
            f"class file {path}: its name becomes the domain's, so it must end in .md and hold only "
            "letters, digits, '.', '_' and '-'."
        )
    raw = read_bytes(path, "the class file", FILE_BYTES_MAX, pipe=False)
    try:
        return _parse(f"{path.stem}.md", _decode(raw))
    except ValueError as error:
        raise InputError(f"class file {path}: {error}") from None


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", "replace")
    else:
        try:
            text = raw.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = raw.decode("cp1252", "replace")
    if "\0" in text:
        raise ValueError("it is not text. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def _sections(text: str) -> Iterator[tuple[int, str, list[tuple[int, str]]]]:
    """Each `## ` heading with its line number and numbered lines. What precedes the first has no name."""
    start, name, fence, fence_start = 1, "", "", 0
    body: list[tuple[int, str]] = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if mark := _FENCE.match(line):
            fence, fence_start = ("", 0) if fence == mark[1] else (fence or mark[1], fence_start or number)
        heading = None if fence else _HEADING.match(line)
        if heading is None:
            body.append((number, line.rstrip()))
        elif heading[1] == "##":
            yield start, name, body
            start, name, body = number, " ".join(heading[2].rstrip("# \t").split()) or "#", []
    if fence:
        raise ValueError(f"line {fence_start}: this code fence is never closed, so it hides the rest of the file.")
    yield start, name, body


def _text(lines: Sequence[tuple[int, str]], start: int, what: str) -> str:
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(line for _, line in lines)).strip()
    if not text:
        raise ValueError(f"line {start}: {what} has no text.")
    if len(text) > SECTION_CHARS_MAX:
        raise ValueError(f"line {start}: {what} is longer than {SECTION_CHARS_MAX} characters. Shorten or split it.")
    return text


def _parse(file: str, text: str) -> Domain:
    (_, _, preamble), *sections = _sections(text)
    blocks = dict.fromkeys(COMPANION_BLOCKS, "")
    classes: list[AttackClass] = []
    seen: dict[str, int] = {}
    for start, name, body in sections:
        if seen.setdefault(name.casefold(), start) != start:
            raise ValueError(f"line {start}: {name!r} is already a heading on line {seen[name.casefold()]}.")
        if block := _BLOCKS.get(name.casefold()):
            blocks[block] = _text(body, start, repr(block))
        else:
            classes.append(_attack_class(file, start, name, body))
    if not classes:
        raise ValueError("it has no class. Start each with a heading like '## Class name'.")
    return Domain(
        file=file,
        applies=_text(preamble, 1, "the opening, which says when this domain applies,"),
        blocks=() if file == ORDINARY else tuple(blocks.items()),
        classes=tuple(classes),
    )


def _attack_class(file: str, start: int, name: str, body: Sequence[tuple[int, str]]) -> AttackClass:
    if len(name) > NAME_CHARS_MAX or "#" in name or not name.isprintable():
        raise ValueError(f"line {start}: a class name is at most {NAME_CHARS_MAX} visible characters, without '#'.")
    listed = {number: match[1] for number, line in body if (match := _CWE_LINE.match(line))}
    if not listed:
        near = difflib.get_close_matches(name.casefold(), _BLOCKS, n=1, cutoff=0.75)
        hint = f" Did you mean the block {_BLOCKS[near[0]]!r}?" if near else ""
        raise ValueError(f"line {start}: class {name!r} needs a line like 'CWE: 89, 564'.{hint}")
    if len(listed) > 1:
        raise ValueError(
            f"line {list(listed)[1]}: class {name!r} has a second CWE line. Is a '## ' heading missing above it?"
        )
    [(number, words)] = listed.items()
    cwes = [_CWE.fullmatch(word) for word in re.split(r"[\s,;]+", words.strip(" \t,;"))]
    if not all(cwes):
        raise ValueError(f"line {number}: {words.strip()[:80]!r} is not a list of CWE numbers like '89, 564'.")
    return AttackClass(
        id=f"{file}#{name}",
        text=_text([each for each in body if each[0] != number], start, f"class {name!r}"),
        cwes=tuple(dict.fromkeys(int(cwe[1]) for cwe in cwes if cwe)),
    )
