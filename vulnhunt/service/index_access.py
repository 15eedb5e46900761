"""The index of findings as one caller may read it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import anyio
from msgspec.structs import replace

from actors import ActorError, Refused
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.index_messages import ListTargets
from vulnhunt.audit.offloading import now
from vulnhunt.errors import InputError
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, Page, RepoQuery
from vulnhunt.method.index.results import Tracked
from vulnhunt.method.index.rows import Decided, Finding, Overview, Repo
from vulnhunt.service.access import Caller, Rules, folder_of, user_of
from vulnhunt.service.indexing import read_ended
from vulnhunt.service.protocol import FindingRecord, ListedTarget, NotFound, TargetList, no_finding
from vulnhunt.service.runtime import Runtime, own_user
from vulnhunt.service.submit import explained
from vulnhunt.source.identity import folder_name, identify
from vulnhunt.source.urls import is_git_url, without_credentials
from vulnhunt.store.index_interface import Audiences, IndexReader, Unindexed, repo_of, shared_audience
from vulnhunt.store.interface import RowReader
from vulnhunt.store.rows import Selection

R = TypeVar("R")

_CATCH_UP_S = 3.0


class IndexAccess:
    """With no `client`, the caller is this process's own user, who sees all, as an operator does."""

    def __init__(self, runtime: Runtime, client: tuple[Rules, Caller] | None) -> None:
        self._runtime = runtime
        self.user = user_of(client[1].reader.uid, runtime.stored.home) if client else own_user(runtime.stored.home)
        self._client = client
        self._reader = client[1].reader if client else None

    @functools.cached_property
    def _audiences(self) -> Audiences:
        if self._client is None or self._client[1].operator:
            return None
        shared = self._client[0].shared_with(self._client[1])
        return (self.user, *(shared_audience(folder_name(repo, "")) for repo in shared))

    async def _catch_up(self, wanted: Callable[[Unindexed], object] = bool) -> None:
        """With much to read, or a full disk, a daemon answers from what it has. The overview says what it lacks."""
        is_daemon = self._runtime.is_daemon
        with anyio.move_on_after(_CATCH_UP_S if is_daemon else None), suppress(Refused, ActorError):
            await self._runtime.indexing.catch_up(wanted)

    async def _ask(self, question: Callable[[IndexReader], R]) -> R:
        await self._catch_up()
        return await self._runtime.stored.query(lambda rows: question(rows.index))

    def _keys(self, index: IndexReader, name: str | None) -> list[str] | None:
        if name is None:
            return None
        found = index.named(identify(name, None, None) if is_git_url(name) else name, self._audiences)
        if not (found := found or index.named(name, self._audiences)):
            raise NotFound(f"There is no repository {without_credentials(name)[:200]!r}. `vulnhunt repos` lists them.")
        return [each.repo_key for each in found]

    async def overview(self, query: OverviewQuery | None = None) -> Overview:
        return await self._ask(lambda index: index.overview(query or OverviewQuery(), self._audiences, now()))

    async def findings(self, query: FindingQuery | None = None) -> Page[Finding]:
        asked = query or FindingQuery()
        return await self._ask(lambda index: index.findings(asked, self._audiences, self._keys(index, asked.repo)))

    async def repos(self, query: RepoQuery | None = None) -> Page[Repo]:
        asked = query or RepoQuery()
        return await self._ask(lambda index: index.repos(asked, self._audiences, self._keys(index, asked.repo), now()))

    async def decisions(self, query: DecisionQuery | None = None) -> Page[Decided]:
        asked = query or DecisionQuery()
        return await self._ask(lambda index: index.decisions(asked, self._audiences, self._keys(index, asked.repo)))

    async def _tracked(self, ids: Sequence[str]) -> list[Tracked]:
        """Another user's finding is not told apart from one that does not exist."""
        found = await self._ask(lambda index: index.tracked(self._audiences, ids=set(ids)))
        for missing in set(ids) - {each.finding.id for each in found}:
            raise no_finding(missing)
        return found

    async def finding(self, finding_id: str) -> FindingRecord:
        (tracked,), stored = await self._tracked([finding_id]), self._runtime.stored
        whole = FindingRecord(finding=tracked.finding, history=tracked.history)
        with suppress(InputError):
            for status in await stored.find(Selection(run_id=tracked.finding.run_id)):
                run = await read_ended(stored, status)
                for record, detail in zip(run.findings, run.details, strict=True):
                    if record.fingerprint == tracked.finding.fingerprint:
                        return replace(whole, record=record, detail=detail)
        return replace(
            whole, missing=f"The folder of run {tracked.finding.run_id}, with its record, is gone or damaged."
        )

    async def list_targets(self, listed: TargetList) -> None:
        def repos(rows: RowReader) -> tuple[Repo, ...]:
            return tuple(self._listed(rows, each) for each in listed.targets)

        with explained():
            message = ListTargets(self.user, listed.name, await self._runtime.stored.query(repos))
            await self._runtime.actors.keeper.ask(message, timeout_s=ANSWER_S)

    def _listed(self, rows: RowReader, listed: ListedTarget) -> Repo:
        """The file system is not asked, so a target that was refused tells the caller nothing of it."""
        for status in rows.find(Selection(run_id=listed.run_id, user=self.user)) if listed.run_id else ():
            return repo_of(status.repo, rows.index.key_of(status.run_id), status.target, self.user)
        repo = target = without_credentials(listed.target)
        with suppress(InputError):
            repo = identify(target, None, None) if is_git_url(target) and not target.startswith("file:") else target
        key = folder_of(repo, self.user, self._reader, self._runtime.config, self._runtime.stored.folders)
        known = [each for each in rows.index.named(target, self._audiences) if each.user in (None, self.user)]
        return replace(known[0] if known else repo_of(repo, key, target, self.user), refused=listed.refused)
