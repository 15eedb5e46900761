"""What `vulnhunt validate` checks, in a findings file, a ledger or a whole run folder."""

import codecs
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from sandbox.interface import Receipt
from vulnhunt import __version__
from vulnhunt.agents.library import load_library
from vulnhunt.errors import InputError
from vulnhunt.formats.documents import FILE_BYTES_MAX, limit_errors
from vulnhunt.formats.layout import DETAILS, FILES, FINDINGS, LEDGER, METADATA, REPORT, SARIF, Format
from vulnhunt.formats.records import Record
from vulnhunt.formats.run import Run
from vulnhunt.formats.shapes import ERRORS_MAX, quoted
from vulnhunt.formats.terms import is_path
from vulnhunt.formats.units import Unit
from vulnhunt.reports import agreement, reading
from vulnhunt.reports.access import ARTIFACT_BYTES_MAX, Folder, FolderError
from vulnhunt.reports.excerpts import excerpt_errors
from vulnhunt.reports.folder import render_reports
from vulnhunt.reports.sarif import claims_of, render_sarif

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
    if path.name in (METADATA, DETAILS, SARIF, REPORT, FILES):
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
        document = beside.decode(name, content)
        kind = _kind_of(path.name, document) or kind
        if shape := reading.other_shape(kind, document):
            raise FolderError(f"{name}: {shape}")
        if errors := limit_errors(content, kind.limits) or kind.errors(document):
            raise FolderError(*(f"{name}: {error}" for error in errors))
        notes = (_BOM_NOTE,) if content.startswith(codecs.BOM_UTF8) else ()
        if kind is LEDGER:
            return _lone_ledger(path, beside, reading.as_units(document), notes)
        return _lone_findings(path, beside, reading.as_records(document), notes)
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
        return _check_run(folder, reading.load_run(folder), snapshots) if ours else _check_foreign(folder, stated)
    except FolderError as error:
        return _outcome(folder.path, error.problems, kind="run" if ours else "foreign_run")


def _check_foreign(folder: Folder, stated: object) -> Outcome:
    findings, ledger = reading.load_both(folder)
    if not isinstance(stated, dict):
        raise FolderError(f"{METADATA}: must be an object, not {quoted(stated)}")
    status = stated.get("run_status")
    complete = status == "complete"
    errors = [
        *_artifact_errors(folder, _cited_artifacts(ledger)),
        *agreement.placeholder_errors(findings),
        *agreement.link_errors(findings, ledger, set() if complete else None),
        *(agreement.open_unit_errors(ledger) if complete else ()),
    ]
    budget, spent = stated.get("budget"), stated.get("agents_spent")
    if type(budget) is int and type(spent) is int and spent > budget:
        errors.append(f"{METADATA}: {spent} agents were spent from a budget of {budget}")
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


def _check_run(folder: Folder, run: Run, snapshots: Path) -> Outcome:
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
    if snapshot := _snapshot(run, snapshots):
        errors += excerpt_errors(run, snapshot)
    elif run.findings:
        skipped.append("Whether the excerpts are what the source held: the run's snapshot is not on this machine.")
    if metadata.vulnhunt_version != __version__:
        version = quoted(metadata.vulnhunt_version)
        skipped.append(f"Whether the reports' wording follows from the JSON: vulnhunt {version} wrote them.")
    # What is derived from a run that is wrong says nothing more.
    errors = errors or list(_derived_errors(folder, run))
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


def _artifact_errors(folder: Folder, hashes: dict[str, str | None]) -> Iterator[str]:
    for path, recorded in hashes.items():
        try:
            if recorded not in (hashlib.sha256(folder.read(path, ARTIFACT_BYTES_MAX)).hexdigest(), None):
                yield f"{quoted(path)}: does not have the hash that {METADATA} records"
        except FolderError as error:
            yield f"the artifact {error}"


def _receipt_errors(folder: Folder, run: Run) -> Iterator[str]:
    for detail in run.details:
        for path, receipt in zip(detail.receipt_paths, detail.receipts, strict=False):
            try:
                if reading.convert(path, folder.json(path), Receipt) != receipt:
                    yield f"{DETAILS}: {quoted(detail.fingerprint)}: a receipt differs from its artifact {quoted(path)}"
            except FolderError as error:
                yield f"the artifact {error}"


def _derived_errors(folder: Folder, run: Run) -> Iterator[str]:
    """Reports are a function of the JSON, so making them again shows any edit on either side."""
    same_version = run.metadata.vulnhunt_version == __version__
    for name, content in render_reports(run).items():
        try:
            # Git on Windows changes line endings.
            if folder.read(name).replace(b"\r\n", b"\n") != content.replace(b"\r\n", b"\n") and same_version:
                yield f"{name}: is not what the JSON files give"
        except FolderError as error:
            yield str(error)
    if run.metadata.agents_spent:
        stated, derived = folder.json(SARIF), folder.decode(SARIF, render_sarif(run))
        if claims_of(stated) != claims_of(derived) or (same_version and stated != derived):
            yield f"{SARIF}: is not what the JSON files give"
