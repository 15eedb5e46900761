"""Triage: finding what a decision is about, and having the keeper store it."""

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import anyio

from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.index_messages import Decide
from vulnhunt.audit.offloading import now
from vulnhunt.errors import InputError
from vulnhunt.formats.run import Run, Triage
from vulnhunt.method.history.triage import Code, lies_under
from vulnhunt.method.index.results import Tracked
from vulnhunt.method.index.rows import CLOSED, Decided, Repo, finding_id
from vulnhunt.method.target.fingerprints import named_by
from vulnhunt.method.target.patterns import Pattern
from vulnhunt.reports.entries import entries_of
from vulnhunt.service.access import folder_of, user_name
from vulnhunt.service.history import root_causes_named
from vulnhunt.service.index_access import IndexAccess
from vulnhunt.service.indexing import read_ended
from vulnhunt.service.protocol import Decision, Decisions, NotFound, no_run
from vulnhunt.service.submit import explained
from vulnhunt.source.git import find_repository
from vulnhunt.source.identity import identify
from vulnhunt.source.urls import is_git_url, parse_git_url
from vulnhunt.store.rows import Selection

_LABEL = re.compile(r"[FL][1-9]\d*")


class _Subject(NamedTuple):
    repo: str
    repo_key: str
    fingerprint: str
    title: str
    file: str
    line: int
    code: Code
    cwe: int | None = None
    places: Sequence[str] = ()
    is_dismissed: bool = False


def _subject(tracked: Tracked) -> _Subject:
    each = tracked.finding
    named = (each.repo, each.repo_key, each.fingerprint, each.title, each.file, each.line)
    return _Subject(*named, tracked, each.cwe, tracked.places, each.state != "open")


class Deciding(IndexAccess):
    async def decide(self, decision: Decision) -> Triage:
        terms = {name: getattr(decision, name) for name in ("target", "repo_id", "state", "reason", "until")}
        (decided,) = await self._decisions(Decisions(names=(decision.fingerprint,), **terms))
        await self._store((decided,))
        return decided.triage

    async def decide_all(self, decisions: Decisions) -> tuple[Decided, ...]:
        if decisions.until and decisions.until.isoformat() < now()[:10]:
            raise InputError(f"The last day, {decisions.until}, is in the past, so the decision would never hold.")
        decided = await self._decisions(decisions)
        return decided if decisions.dry_run else await self._store(decided)

    async def _store(self, decided: tuple[Decided, ...]) -> tuple[Decided, ...]:
        with explained():
            return await self._runtime.actors.keeper.ask(Decide(decided), timeout_s=ANSWER_S)

    async def _decisions(self, asked: Decisions) -> tuple[Decided, ...]:
        with explained():
            subjects = {(each.repo_key, each.fingerprint): each for each in await self._subjects(asked)}
        author, at = await anyio.to_thread.run_sync(user_name, self.user), now()
        return tuple(
            Decided(
                id=finding_id(each.repo_key, each.fingerprint),
                repo=each.repo,
                repo_key=each.repo_key,
                title=each.title,
                file=each.file,
                line=each.line,
                triage=Triage(
                    fingerprint=each.fingerprint,
                    state=asked.state,
                    reason=asked.reason,
                    author=author,
                    decided_at=at,
                    until=asked.until.isoformat() if asked.until else None,
                    code=each.code.code,
                    trace_code=each.code.trace_code,
                ),
            )
            for each in subjects.values()
        )

    async def _subjects(self, asked: Decisions) -> list[_Subject]:
        _check(asked)
        stored = self._runtime.stored
        if asked.run:
            repo, run = await self._run(asked.run)
            tracked = await self._ask(lambda index: index.tracked(None, key=repo.repo_key))
            labelled = _labelled(repo, run, tracked)
            if not asked.names:
                return _chosen(asked, list(labelled.values()), f"run {asked.run}")
            return [_named(name, labelled, f"run {asked.run}") for name in asked.names]
        if not asked.target:
            return list(map(_subject, await self._tracked(asked.ids)))
        name, key = await anyio.to_thread.run_sync(self._identity, asked.target, asked.repo_id)
        await self._runtime.indexing.catch_up(lambda run: run.repo_key == key)
        if not asked.names:
            tracked = await stored.query(lambda rows: rows.index.tracked(None, key=key))
            return _chosen(asked, [_subject(each) for each in tracked if each.finding.state not in CLOSED], name)
        try:
            found = await anyio.to_thread.run_sync(root_causes_named, stored.folders, key, name, asked.names)
        except InputError as error:
            raise NotFound(str(error)) from None
        return [
            _Subject(name, key, fingerprint, fingerprint, each.file, each.line, each)
            for fingerprint, each in found.items()
        ]

    async def _run(self, run_id: str) -> tuple[Repo, Run]:
        stored = self._runtime.stored
        for status in await stored.find(Selection(run_id=run_id, user=self.user if self._audiences else None)):
            if status.run_status == "in_progress":
                raise InputError(f"Run {run_id} has not ended. `vulnhunt watch {run_id}` waits for it.")
            await self._runtime.indexing.catch_up(lambda run: run.run_id == run_id)
            for repo in await stored.query(lambda rows: rows.index.named(rows.index.key_of(run_id), self._audiences)):
                return repo, await read_ended(stored, status)
        raise no_run(run_id)

    def _identity(self, target: str, repo_id: str | None) -> tuple[str, str]:
        if self._client:
            self._client[0].check_target(target, self._client[1])
        repo = identify(target, None if repo_id else self._remote(target), repo_id)
        return repo, folder_of(repo, self.user, self._reader, self._runtime.config, self._runtime.stored.folders)

    def _remote(self, target: str) -> str | None:
        url = parse_git_url(target) if is_git_url(target) else None
        if url and url.scheme != "file":
            return None
        try:
            with tempfile.TemporaryDirectory() as scratch:
                path = os.path.realpath(url.path if url else target)
                repository = find_repository(path, Path(scratch), self._reader, bare_too=bool(url))
                # As in a snapshot: a work tree that ignores the folder disowns it.
                if repository and repository.prefix and not repository.tracked() and repository.ignored(["."]):
                    return None
                return repository.remote if repository else None
        except OSError:
            raise InputError(f"The target {target!r} does not exist, or is not a folder that you can read.") from None


def _check(asked: Decisions) -> None:
    if not asked.reason.strip():
        raise InputError("The reason must say why.")
    if sum(map(bool, (asked.ids, asked.run, asked.target))) != 1:
        raise InputError("Give one of these: the findings' ids, a run, or a target.")
    ways = sum(map(bool, (asked.ids, asked.names, asked.path or asked.cwe, asked.everything)))
    if ways != 1:
        raise InputError("Choose the findings in one way: by name, by --path and --cwe, or with --all.")
    if asked.target and (label := next(filter(_LABEL.fullmatch, asked.names), None)):
        raise InputError(f"A label such as {label} holds for one report only. Name its run in place of the target.")


def _labelled(repo: Repo, run: Run, tracked: Sequence[Tracked]) -> dict[str, _Subject]:
    dismissed = {each.finding.fingerprint: each.finding.state not in ("open", *CLOSED) for each in tracked}
    return {
        entry.label: _Subject(
            *(repo.repo, repo.repo_key, record.fingerprint, record.title, detail.anchor.file, detail.anchor.line),
            code=detail.anchor,
            cwe=detail.cwe,
            places=[each.file for each in record.evidence],
            is_dismissed=dismissed.get(record.fingerprint, detail.suppressed),
        )
        for entry in (*entries_of(run, "confirmed"), *entries_of(run, "needs_validation"))
        for record, detail in [(entry.record, entry.detail)]
    }


def _named(name: str, labelled: dict[str, _Subject], where: str) -> _Subject:
    if _LABEL.fullmatch(name):
        if name not in labelled:
            raise NotFound(f"The report of {where} has no {name}.")
        return labelled[name]
    known = {each.fingerprint: each for each in labelled.values()}
    try:
        return known[named_by(name, known, where)]
    except InputError as error:
        raise NotFound(str(error)) from None


def _chosen(asked: Decisions, subjects: list[_Subject], where: str) -> list[_Subject]:
    """A sweeping decision leaves alone what has a reason of its own already."""
    pattern, to_open = Pattern(asked.path) if asked.path else None, asked.state == "open"
    chosen = [
        each
        for each in subjects
        if each.is_dismissed == to_open
        and (not asked.cwe or each.cwe in asked.cwe)
        and (pattern is None or lies_under(pattern, each.places))
    ]
    if not chosen:
        raise NotFound(
            f"No {'dismissed' if to_open else 'open'} finding or lead of {where} matches. Nothing was decided."
        )
    return chosen
