"""Finding and reading the project file that an order names, and what the operator leaves out of a run."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from vulnhunt.errors import InputError
from vulnhunt.formats.project import BYTES_MAX, FORMAT_VERSION, Project
from vulnhunt.formats.run import Excluded
from vulnhunt.formats.start import problems
from vulnhunt.method.history.triage import check_dismissals
from vulnhunt.method.target.patterns import Pattern
from vulnhunt.method.target.survey import Manifest
from vulnhunt.service.typed_files import decode, from_toml
from vulnhunt.source.access import Reader, read_bytes
from vulnhunt.source.git import Repository
from vulnhunt.source.urls import is_git_url

_NAMED_MAX = 20
_WHAT = "the project file"


def parse_project(content: bytes, name: str) -> Project:
    project = from_toml(decode(content, f"{_WHAT} {name}"), f"{_WHAT} {name}", Project, FORMAT_VERSION)
    try:
        for pattern in (*project.exclude, *(project.tests.files if project.tests else ())):
            Pattern(pattern)
        if problem := project.start and next(problems(project.start), None):
            raise InputError(f"[start] {problem}")
        check_dismissals(project.triage)
    except InputError as error:
        raise InputError(f"In {_WHAT} {name}: {error}") from None
    return project


def read_project(
    name: str, target: str, manifest: Manifest, tree: Path, repository: Repository | None, reader: Reader | None
) -> Project | None:
    """A relative `name` is in the target. None if a change brings the file, since it must not excuse itself."""
    prefix = manifest.source_ref.prefix
    path = _in_repository(name, target, prefix)
    if path is not None and repository and manifest.diff:
        if (content := repository.file_at(manifest.diff.base, path, BYTES_MAX)) is not None:
            return parse_project(content, f"{name} at the base of the diff")
        _current(name, path, target, manifest, tree, reader)  # a mistyped name is still an error
        return None
    return parse_project(_current(name, path, target, manifest, tree, reader), name)


def _current(name: str, path: str | None, target: str, manifest: Manifest, tree: Path, reader: Reader | None) -> bytes:
    prefix = manifest.source_ref.prefix
    if copied := next((file for file in manifest.files if prefix + file.path == path and file.sha256), None):
        return read_bytes(tree / copied.path, _WHAT, BYTES_MAX)
    if is_git_url(target) and not os.path.isabs(name):
        raise InputError(f"The target has no project file {name!r}.")
    return read_bytes(Path(target, name), _WHAT, BYTES_MAX, reader)


def _in_repository(name: str, target: str, prefix: str) -> str | None:
    """Its path from the repository's root, or from the target if there is none. None if it lies outside."""
    if not os.path.isabs(name):
        spellings = [name]
    elif is_git_url(target):
        spellings = []
    else:
        # As it was given comes first, or a link that a change adds could lead out of the repository.
        real = os.path.realpath(target)
        spellings = [os.path.relpath(name, target), os.path.relpath(name, real)]
        spellings += [os.path.relpath(os.path.realpath(above), real) + name[len(above) :] for above in _above(name)]
    paths = (os.path.normpath(prefix + each) for each in spellings)
    return next((path for path in paths if path.split("/")[0] != ".."), None)


def _above(name: str) -> Iterator[str]:
    """From the top down to itself."""
    return map(str, [*reversed(Path(name).parents[:-1]), Path(name)])


def exclusions(flags: Sequence[str], project: Project, manifest: Manifest) -> tuple[Excluded, ...]:
    found = []
    for text, reason in (dict.fromkeys(flags, "") | project.exclude).items():
        pattern = Pattern(text)
        paths = [file.path for file in manifest.files if pattern.matches(file.path)]
        found.append(Excluded(pattern=text, reason=reason, files=len(paths), named=tuple(paths[:_NAMED_MAX])))
    return tuple(found)
