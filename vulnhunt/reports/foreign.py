"""Reading an earlier run: one of ours, or one written by Cloudflare's security-audit-skill.

There a model writes the files, and its validators may never have run. So whatever holds on its own is kept, in any
order and with Windows paths, and the run's notices say what was left out.
"""

import re
from pathlib import Path
from typing import Any, get_args

from vulnhunt.errors import InputError
from vulnhunt.formats.layout import FINDINGS, LEDGER, METADATA, Format
from vulnhunt.formats.run import Metadata, Profile, Reason, Run, SourceRef
from vulnhunt.formats.terms import visible
from vulnhunt.reports.access import Folder, FolderError
from vulnhunt.reports.reading import as_records, as_units, is_ours, load_run, other_shape, part_names
from vulnhunt.source.access import Reader

FILE_BYTES_MAX = 32 << 20
ITEMS_MAX = 100_000

_COMMIT = re.compile(r"(?:git:|commit:? )?([0-9a-f]{7,64})\b")
_DIRTY = re.compile(r"(?<!not )\bdirty\b(?!\W{0,3}(?:false|no)\b)", re.IGNORECASE)
_PATH_KEYS = ("file", "file_name", "artifact", "starting_paths", "reviewed_paths")


def read_earlier(folder: Path, reader: Reader | None = None) -> Run:
    """A run with a ledger, or an `InputError` that says why there is none.

    Another tool's run has no details, no files and an empty `vulnhunt_version`. Its `notices` are for the user.
    """
    opened = Folder(folder, reader)
    try:
        stated = opened.json(METADATA) if METADATA in opened.names else {}
        run = load_run(opened) if is_ours(stated) else _foreign_run(opened, stated)
    except FolderError as error:
        raise InputError(f"Cannot use {folder} as an earlier run: {error}") from None
    if is_ours(stated) and (run.metadata.run_status == "in_progress" or not run.metadata.agents_spent):
        state = "has not ended" if run.metadata.run_status == "in_progress" else "ended before any agent started"
        raise InputError(f"Cannot use {folder} as an earlier run: it {state}, so it has no ledger.")
    return run


def _foreign_run(folder: Folder, stated: object) -> Run:
    notices: list[str] = []
    findings = _usable_items(folder, FINDINGS, notices)
    ledger = _usable_items(folder, LEDGER, notices)
    metadata = _metadata(folder, stated if isinstance(stated, dict) else {}, notices)
    return Run(metadata=metadata, ledger=as_units(ledger), findings=as_records(findings))


def _usable_items(folder: Folder, kind: Format, notices: list[str]) -> list[Any]:
    items: list[Any] = []
    for name in part_names(folder, kind):
        document = folder.json(name, FILE_BYTES_MAX)
        if shape := other_shape(kind, document):
            raise FolderError(f"{name}: {shape}")
        items += document
    if len(items) > ITEMS_MAX:
        raise FolderError(f"{kind.name()}: has {len(items):,} items, and the limit is {ITEMS_MAX:,}")
    usable: dict[str, Any] = {}
    first_error = ""
    for index, item in enumerate(items):
        errors = kind.errors([item := _with_slashes(item)])
        if not errors and usable.setdefault(item[kind.key], item) is not item:
            errors = (f"$[0].{kind.key}: repeats that of an earlier item",)
        if errors and not first_error:
            first_error = errors[0].replace("$[0]", f"$[{index}]", 1)
    if items and not usable:
        raise FolderError(f"{kind.name()}: none of its {len(items)} items follows the format; {first_error}")
    if left_out := len(items) - len(usable):
        notices.append(
            f"Left out {left_out} of the {len(items)} items of {folder.path / kind.name()} "
            f"for breaking the format; the first: {first_error}"
        )
    return [usable[key] for key in sorted(usable)]


def _with_slashes(value: Any, key: str = "", depth: int = 0) -> Any:
    if isinstance(value, str) and key in _PATH_KEYS:
        return _relative(value)
    if depth > 6:  # deeper than any path of the formats
        return value
    if isinstance(value, list):
        return [_with_slashes(each, key, depth + 1) for each in value]
    if isinstance(value, dict):
        return {name: _with_slashes(each, name, depth + 1) for name, each in value.items()}
    return value


def _relative(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").rstrip("/")


def _metadata(folder: Folder, stated: dict[str, Any], notices: list[str]) -> Metadata:
    def first(kind: type, *spellings: str) -> Any:
        return next((stated[key] for key in spellings if type(stated.get(key)) is kind), None)

    def text(*spellings: str) -> str:
        return visible(first(str, *spellings) or "")

    def paths(*spellings: str) -> tuple[str, ...]:
        return tuple(visible(_relative(each)) for each in first(list, *spellings) or () if isinstance(each, str))

    scope = paths("scope_paths", "scope")
    scope = () if {"", "."}.intersection(scope) else scope
    profile: Any = text("profile").lower()
    reason: Any = text("incomplete_reason")
    complete = text("run_status", "status").lower() in ("complete", "completed")
    return Metadata(
        vulnhunt_version="",
        run_id=text("run_id") or visible(folder.path.absolute().name),
        repo=text("repo", "repository"),
        target=text("target"),
        source_ref=_source_ref(stated.get("source_ref")),
        profile=profile if profile in get_args(Profile) else "standard",
        scope_paths=scope,
        budget=first(int, "budget"),
        agents_spent=first(int, "agents_spent", "agent_invocations") or 0,
        model="",
        verifier_model="",
        selected_companion_files=paths("selected_companion_files", "companions_selected", "companions"),
        prior_run_paths=paths("prior_run_paths", "prior_runs"),
        shared_file_owners=(),
        started_at=text("started_at", "created_at", "date"),
        run_status="complete" if complete else "incomplete",
        incomplete_reason=reason if reason in get_args(Reason) else None,
        incomplete_detail="" if complete else reason or "The run does not say that it is complete.",
        partial=bool(scope) or profile not in ("standard", "deep"),
        notices=tuple(notices),
    )


def _source_ref(stated: object) -> SourceRef:
    if isinstance(stated, dict):
        named = next((stated[key] for key in ("commit", "sha", "head") if key in stated), None)
        dirty = any(stated.get(key) is True for key in ("dirty", "worktree_dirty"))
    else:
        named, dirty = stated, isinstance(stated, str) and _DIRTY.search(stated) is not None
    commit = _COMMIT.match(named.lower()) if isinstance(named, str) else None
    return SourceRef(snapshot="", commit=commit[1] if commit else None, dirty=dirty)
