"""Reading a run folder that vulnhunt wrote."""

import codecs
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from vulnhunt.errors import InputError
from vulnhunt.formats.documents import FILE_BYTES_MAX, limit_errors
from vulnhunt.formats.layout import DETAILS, FILES, FINDINGS, LEDGER, METADATA, Format
from vulnhunt.formats.records import Record
from vulnhunt.formats.run import FORMAT_VERSION, Detail, FileCoverage, Metadata, Run
from vulnhunt.formats.shapes import quoted
from vulnhunt.formats.terms import visible
from vulnhunt.formats.units import Unit
from vulnhunt.reports.access import Folder, FolderError

PARTS_MAX = 100

T = TypeVar("T")


def read_run(folder: Path) -> Run:
    """Read a run whose files are well formed. Whether what they say is backed up is for `checking` to tell."""
    opened = Folder(folder)
    try:
        return load_run(opened)
    except FolderError as error:
        raise InputError(f"Cannot read the run in {folder}: {error}") from None


def load_run(folder: Folder) -> Run:
    document = folder.json(METADATA)
    if not is_ours(document):
        raise FolderError(f"{METADATA}: has no format_version, so vulnhunt did not write this run")
    version = document.get("format_version")
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"The run in {folder.path} has format_version {version}, and this vulnhunt reads up to {FORMAT_VERSION}. "
            "Upgrade vulnhunt to read it."
        )
    if version not in range(1, FORMAT_VERSION + 1):
        raise FolderError(f"{METADATA}: $.format_version: must be from 1 to {FORMAT_VERSION}, not {quoted(version)}")
    # A struct would fill these in, and a default must never stand in for what a run says of itself.
    if missing := [key for key in ("run_status", "agents_spent", "budget", "partial") if key not in document]:
        raise FolderError(f'{METADATA}: the key "{missing[0]}" is missing')
    metadata = convert(METADATA, document, Metadata)
    architecture = convert(METADATA, document.get("architecture", ""), str)
    if metadata.run_status == "in_progress" or not (metadata.agents_spent or FINDINGS.name() in folder.names):
        return Run(metadata=metadata, architecture=architecture)
    findings, ledger = load_both(folder)
    return Run(
        metadata=metadata,
        architecture=architecture,
        ledger=ledger,
        files=convert(FILES, folder.json(FILES), tuple[FileCoverage, ...]),
        findings=findings,
        details=_details(folder, findings),
    )


def is_ours(metadata: object) -> bool:
    """Either key is enough, so that losing one does not get a run the lighter checks of another tool's."""
    return isinstance(metadata, dict) and ("format_version" in metadata or "vulnhunt_version" in metadata)


def load_both(folder: Folder) -> tuple[tuple[Record, ...], tuple[Unit, ...]]:
    """The findings and the ledger, from all of their parts. The error has the problems of both."""
    problems: list[str] = []
    items: list[list[Any]] = []
    for kind in (FINDINGS, LEDGER):
        try:
            items.append(load_items(folder, kind, part_names(folder, kind)))
        except FolderError as error:
            problems += error.problems
    if problems:
        raise FolderError(*problems)
    return as_records(items[0]), as_units(items[1])


def part_names(folder: Folder, kind: Format) -> list[str]:
    """Up to the highest number that is there, so that a part lost from the middle is missed."""
    numbered = (re.fullmatch(rf"{kind.stem}-([1-9][0-9]{{0,2}})\.json", name) for name in folder.names)
    count = max((int(match[1]) for match in numbered if match), default=1)
    if count > PARTS_MAX:
        raise FolderError(f"{kind.name(count)}: is past the limit of {PARTS_MAX} parts")
    return [kind.name(number) for number in range(1, count + 1)]


def load_items(folder: Folder, kind: Format, names: list[str]) -> list[Any]:
    parts = {}
    for name in names:
        content = folder.read(name, FILE_BYTES_MAX).removeprefix(codecs.BOM_UTF8)
        parts[name] = folder.decode(name, content)
        if shape := other_shape(kind, parts[name]):
            raise FolderError(f"{name}: {shape}")
        if errors := limit_errors(content, kind.limits):
            raise FolderError(f"{name}: {errors[0]}")
    if problems := kind.whole_errors(parts):
        raise FolderError(*problems)
    return [item for part in parts.values() for item in part]


def other_shape(kind: Format, document: object) -> str | None:
    """What a file is, if it has the name of this format and is plainly something else."""
    wanted = "finding records" if kind is FINDINGS else "coverage units"
    if not isinstance(document, list):
        keys = ", ".join(map(quoted, list(document)[:5])) if isinstance(document, dict) else ""
        held = f"an object with the keys {keys}" if keys else quoted(document)
        return f"is in an unrelated format: it holds {held}, not an array of {wanted}"
    objects = [item for item in document if isinstance(item, dict)]
    if kind is FINDINGS and any("verdict" in item for item in objects):
        if any("fingerprint" in item or "evidence" in item for item in objects):
            return None
        return "is in the older findings format of security-audit-skill, which has no fingerprints and no evidence"
    if document and not any(kind.key in item or "canonical_refs" in item for item in objects):
        return f"is in an unrelated format: none of its items has a {kind.key}, so they are not {wanted}"
    return None


def as_records(items: list[Any]) -> tuple[Record, ...]:
    return convert(FINDINGS.name(), items, tuple[Record, ...], strict=False)  # the formats allow 1.0 for 1


def as_units(items: list[Any]) -> tuple[Unit, ...]:
    return convert(LEDGER.name(), items, tuple[Unit, ...], strict=False)


def convert(name: str, document: object, kind: type[T], *, strict: bool = True) -> T:
    try:
        return msgspec.convert(document, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise FolderError(f"{name}: {visible(str(error)[:300])}") from None


def _details(folder: Folder, findings: tuple[Record, ...]) -> tuple[Detail, ...]:
    details = convert(DETAILS, folder.json(DETAILS), dict[str, Detail])
    recorded = {record.fingerprint for record in findings}
    problems = [
        *(f"{DETAILS}: has nothing for {quoted(each)}" for each in sorted(recorded - details.keys())),
        *(f"{DETAILS}: {quoted(each)} is not in {FINDINGS.name()}" for each in sorted(details.keys() - recorded)),
        *(f"{DETAILS}: {quoted(key)} holds another's" for key, detail in details.items() if detail.fingerprint != key),
    ]
    if problems:
        raise FolderError(*problems)
    return tuple(details[record.fingerprint] for record in findings)
