"""Run folders on disk, from the runs of `tests.support.runs`."""

import json
from pathlib import Path

import msgspec

from tests.support.runs import artifacts_of, source_of
from vulnhunt.reports.folder import render


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_run(folder, run):
    return write_files(folder, artifacts_of(run) | render(run))


def write_snapshot(snapshots, run):
    return write_files(snapshots / run.metadata.run_id / "tree", source_of(run))


def write_foreign(folder, run, **metadata):
    """As security-audit-skill leaves it: the two formats, artifacts, and metadata with no version."""
    stated = {"run_id": "run-1", "repo": "notes", "source_ref": "HEAD", "profile": "standard", "budget": None}
    documents = {
        "run-metadata.json": {**stated, "run_status": "complete", **metadata},
        "findings.json": run.findings,
        "coverage-ledger.json": run.ledger,
    }
    return write_files(
        folder, artifacts_of(run) | {name: msgspec.json.encode(each) for name, each in documents.items()}
    )


def blamed(outcome):
    """The files in which `validate` found something wrong."""
    return sorted({error.partition(": ")[0] for error in outcome.errors})


def as_git_on_windows(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))


def edit_json(path, change):
    document = json.loads(path.read_bytes())
    change(document)
    path.write_text(json.dumps(document))
