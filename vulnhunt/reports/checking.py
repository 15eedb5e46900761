"""What `vulnhunt validate` checks, in a findings file, a ledger or a whole run folder."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from sandbox.interface import Receipt
from vulnhunt.agents.library import load_library
from vulnhunt.errors import InputError
from vulnhunt.formats import layout
from vulnhunt.formats.documents import FILE_BYTES_MAX
from vulnhunt.formats.layout import DETAILS, FILE_HASHES, FINDINGS, LEDGER, METADATA, OWN_HASH, Format
from vulnhunt.formats.records import Record
from vulnhunt.formats.run import Run
from vulnhunt.formats.shapes import ERRORS_MAX, quoted
from vulnhunt.formats.terms import is_path, visible
from vulnhunt.formats.units import Unit
from vulnhunt.reports import agreement, format_1, reading
from vulnhunt.reports.access import ARTIFACT_BYTES_MAX, Folder, FolderError
from vulnhunt.reports.excerpts import excerpt_errors

_RENDERED = (layout.FILES, DETAILS, layout.SARIF, layout.PAGE, *layout.MARKDOWN)
_BOM_NOTE = "The file starts with a byte order mark, which security-audit-skill's own validators refuse."


class Outcome(Struct, frozen=True, kw_only=True):
    path: str
    kind: Literal["findings", "ledger", "run", "foreign_run"]
    valid: bool
    findings: int | None = None
    units: int | None = None
    run_status: str | None = None  # a valid run may be incomplete
    errors: tuple[str, ...] = ()  # the first 100
    more_errors: bool = False
    skipped: tuple[str, ...] = ()  # checks that could not be made, and why
    notes: tuple[str, ...] = ()


def check(path: Path, snapshots: Path) -> Outcome:
    """What is wrong with the file or run folder at `path`. Raises `InputError` if it is not one, or cannot be judged.

    `snapshots` is where this installation keeps them, a folder for each run id.
    """
    if os.path.isdir(path):
        return _check_folder(Folder(path), snapshots)
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist. Name a run folder, a findings.json or a coverage-ledger.json.")
    real = path.resolve()
    if not (real.is_file() and os.access(real, os.R_OK)):
        raise InputError(f"{path} is not a regular file that you can read.")
    if path.name in (METADATA, *_RENDERED):
        raise InputError(f"{path.name} is checked only as part of its run. Name the folder: {path.parent}")
    return _check_file(path, Folder(real.parent), real.name)


def _outcome(path: Path, errors: Iterable[str], **facts: Any) -> Outcome:
    found = tuple(dict.fromkeys(errors))
    more = len(found) >= ERRORS_MAX  # each format stops looking there
    return Outcome(path=str(path), valid=not found, errors=found[:ERRORS_MAX], more_errors=more, **facts)


def _check_file(path: Path, beside: Folder, name: str) -> Outcome:
    kind = LEDGER if re.search("ledger|coverage", path.name, re.IGNORECASE) else FINDINGS
    try:
        content = beside.read(name, FILE_BYTES_MAX)
        kind = _kind_of(path.name, beside.decode(name, content)) or kind
        items = reading.load_items(beside, kind, [name])
        notes = (_BOM_NOTE,) if content.startswith(codecs.BOM_UTF8) else ()
        if kind is LEDGER:
            return _lone_ledger(path, beside, reading.as_units(items), notes)
        return _lone_findings(path, beside, reading.as_records(items), notes)
    except FolderError as error:
        return _outcome(path, error.problems, kind="ledger" if kind is LEDGER else "findings")


def _kind_of(name: str, document: object) -> Format | None:
    """By its standard name, or else by what it holds."""
    for kind in (FINDINGS, LEDGER):
        if re.fullmatch(rf"{kind.stem}(-[0-9]+)?\.json", name):
            return kind
    keys = {key for item in document if isinstance(item, dict) for key in item} if isinstance(document, list) else ()
    return LEDGER if "coverage_id" in keys or "canonical_refs" in keys else FINDINGS if "verdict" in keys else None


def _lone_findings(path: Path, beside: Folder, findings: tuple[Record, ...], notes: tuple[str, ...]) -> Outcome:
    # In one of our folders, excerpts show whether line 1 is meant: a key can be committed there.
    errors = () if DETAILS in beside.names else agreement.placeholder_errors(findings)
    skipped = ("The ledger, evidence and reports: name the run folder to check them.",)
    return _outcome(path, errors, kind="findings", findings=len(findings), skipped=skipped, notes=notes)


def _lone_ledger(path: Path, beside: Folder, ledger: tuple[Unit, ...], notes: tuple[str, ...]) -> Outcome:
    artifacts = _cited_artifacts(ledger)
    skipped = ["The findings and reports: name the run folder to check them."]
    if artifacts and not beside.names.intersection((METADATA, "agents")):
        skipped.append(f"Whether the artifacts exist ({len(artifacts)} cited): this file is not in a run folder.")
        artifacts = {}
    errors = _artifact_errors(beside, artifacts)
    return _outcome(path, errors, kind="ledger", units=len(ledger), skipped=tuple(skipped), notes=notes)


def _check_folder(folder: Folder, snapshots: Path) -> Outcome:
    if not folder.names.intersection((METADATA, FINDINGS.name(), LEDGER.name())):
        raise InputError(f"{folder.path} is not a run folder: it has no {METADATA}, findings.json or ledger.")
    ours = DETAILS in folder.names
    try:
        stated = folder.json(METADATA) if METADATA in folder.names else {}
        ours = ours or reading.is_ours(stated)
        return _check_run(folder, stated, snapshots) if ours else _check_foreign(folder, stated)
    except FolderError as error:
        return _outcome(folder.path, error.problems, kind="run" if ours else "foreign_run")


def _check_foreign(folder: Folder, stated: object) -> Outcome:
    findings, ledger = reading.load_both(folder)
    if not isinstance(stated, dict):
        raise FolderError(f"{METADATA}: must be an object, not {quoted(stated)}")
    status = stated.get("run_status")
    errors = _foreign_errors(folder, stated, findings, ledger, whole=True)
    skipped = ["Receipts, cited lines, verifiers, class names, hashes and reports: vulnhunt did not write this run."]
    if METADATA not in folder.names:
        skipped.append(f"The run's status and spending: there is no {METADATA}.")
    return _outcome(
        folder.path,
        errors,
        kind="foreign_run",
        findings=len(findings),
        units=len(ledger),
        run_status=status if status in ("in_progress", "complete", "incomplete") else None,
        skipped=tuple(skipped),
    )


def _foreign_errors(
    folder: Folder, stated: Mapping[str, Any], findings: tuple[Record, ...], ledger: tuple[Unit, ...], *, whole: bool
) -> Iterator[str]:
    """`whole` is false if items were left out, so that the others may refer to what is not there."""
    complete = stated.get("run_status") == "complete"
    yield from _artifact_errors(folder, _cited_artifacts(ledger))
    yield from agreement.placeholder_errors(findings)
    yield from agreement.link_errors(findings, ledger, set() if complete else None) if whole else ()
    yield from agreement.open_unit_errors(ledger) if complete else ()
    budget, spent = stated.get("budget"), stated.get("agents_spent")
    if type(budget) is int and type(spent) is int and spent > budget:
        yield f"{METADATA}: {spent} agents were spent from a budget of {budget}"


def first_error(folder: Folder, run: Run) -> str | None:
    """What `validate` has against a run as `read_earlier` gave it. Its snapshot is not looked for."""
    stated = folder.json(METADATA) if METADATA in folder.names else {}
    if run.metadata.vulnhunt_version:
        return next(iter(_check_run(folder, stated, None).errors), None)
    stated = stated if isinstance(stated, dict) else {}
    return next(_foreign_errors(folder, stated, run.findings, run.ledger, whole=not run.metadata.notices), None)


def _check_run(folder: Folder, stated: dict[str, Any], snapshots: Path | None) -> Outcome:
    run = reading.load_run(folder)
    metadata = run.metadata
    if metadata.run_status == "in_progress":
        error = f"{METADATA}: the run has not ended, so there is nothing to check yet"
        return _outcome(folder.path, [error], kind="run", run_status=metadata.run_status)
    skipped: list[str] = []
    errors = [
        *agreement.disagreements(run, load_library()),
        *_artifact_errors(folder, _cited_artifacts(run.ledger) | dict(metadata.artifacts)),
        *_receipt_errors(folder, run),
    ]
    if snapshot := snapshots and _snapshot(run, snapshots):
        errors += excerpt_errors(run, snapshot)
    elif run.findings:
        skipped.append("Whether the excerpts are what the source held: the run's snapshot is not on this machine.")
    # Any key of format 2 is enough, so that losing some does not get a run the lighter checks of format 1.
    if metadata.format_version > 1 or stated.keys() & {FILE_HASHES, OWN_HASH, "rules"}:
        errors += _edit_errors(folder, stated)
    else:
        errors += format_1.report_errors(folder, run)
        skipped.append(format_1.SKIPPED)
    return _outcome(
        folder.path,
        errors,
        kind="run",
        findings=len(run.findings),
        units=len(run.ledger),
        run_status=metadata.run_status,
        skipped=tuple(skipped),
    )


def _snapshot(run: Run, snapshots: Path) -> Folder | None:
    run_id = run.metadata.run_id
    try:
        return Folder(snapshots / run_id / "tree") if is_path(run_id) and "/" not in run_id else None
    except InputError:
        return None


def _cited_artifacts(ledger: Iterable[Unit]) -> dict[str, str | None]:
    return {check.artifact: None for unit in ledger for check in agreement.checks_of(unit) if check.artifact}


def _artifact_errors(folder: Folder, hashes: Mapping[str, str | None]) -> Iterator[str]:
    return (f"the artifact {error}" for error in _hash_errors(folder, hashes))


def _edit_errors(folder: Folder, stated: dict[str, Any]) -> Iterable[str]:
    """The reports were made from the JSON when the hashes were, so an edit on either side shows."""
    if stated.get(OWN_HASH) != layout.own_hash(stated):
        return [f"{METADATA}: has been edited: its {OWN_HASH} is missing, or is not that of its content"]
    parts = (name for kind in (FINDINGS, LEDGER) for name in reading.part_names(folder, kind))
    present = sorted(folder.names.intersection((*_RENDERED, *parts)))
    hashes = reading.convert(METADATA, stated.get(FILE_HASHES), dict[str, str])
    return _hash_errors(folder, dict.fromkeys(present, "") | hashes)


def _hash_errors(folder: Folder, hashes: Mapping[str, str | None]) -> Iterator[str]:
    """A file whose hash is None need only be there."""
    for path, recorded in hashes.items():
        try:
            content = folder.read(path, ARTIFACT_BYTES_MAX)
        except FolderError as error:
            yield str(error)
            continue
        as_written = content, content.replace(b"\r\n", b"\n")  # git on Windows changes line endings
        if recorded is not None and all(hashlib.sha256(each).hexdigest() != recorded for each in as_written):
            yield f"{visible(path)}: does not have the hash that {METADATA} records"


def _receipt_errors(folder: Folder, run: Run) -> Iterator[str]:
    for detail in run.details:
        for path, receipt in zip(detail.receipt_paths, detail.receipts, strict=False):
            try:
                if reading.convert(path, folder.json(path), Receipt) != receipt:
                    yield f"{DETAILS}: {quoted(detail.fingerprint)}: a receipt differs from its artifact {quoted(path)}"
            except FolderError as error:
                yield f"the artifact {error}"
