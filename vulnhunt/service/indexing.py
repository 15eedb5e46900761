"""Bringing ended runs to the keeper, for the index. A run stays marked until it is in, so a crash loses none."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import anyio

from actors import ActorError, Address, Crashed, Refused, Stopped, TimedOut
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.index_messages import AddRun, Decide
from vulnhunt.audit.messages import KeeperRequest
from vulnhunt.audit.offloading import now
from vulnhunt.errors import InputError
from vulnhunt.formats.run import Run
from vulnhunt.reports.reading import read_run
from vulnhunt.service.stored_runs import StoredRuns
from vulnhunt.store.index_interface import Unindexed
from vulnhunt.store.interface import Passing, RowReader
from vulnhunt.store.rows import Selection, Status

_ROUND_S = 1.0
_AFTER_FAULT_S = 30.0
_OTHERS_DAYS = 30 / 86_400  # for so long, a run is left to the process that ended it, which has its files at hand

log = logging.getLogger(__name__)


async def read_ended(stored: StoredRuns, status: Status) -> Run:
    """Raises `InputError` if its folder is gone or damaged."""
    run = await anyio.to_thread.run_sync(read_run, await stored.bring_folder(status))
    if run.metadata.run_id != status.run_id or run.metadata.run_status == "in_progress":
        raise InputError(f"{status.output_dir} does not hold the results of run {status.run_id}.")
    return run


def _is_waiting(run_id: str, rows: RowReader) -> bool:
    return bool(rows.index.unindexed(run_id))


@dataclass
class Indexing:
    keeper: Address[KeeperRequest]
    stored: StoredRuns
    is_own: Callable[[str], object]  # whether this process ended the run
    _turn: anyio.Lock = field(default_factory=anyio.Lock)

    async def keep_up(self) -> None:
        """It also tries the unreadable runs once more, since their folders may have been restored."""
        to_retry = None
        while True:
            try:
                await self.catch_up(lambda run: self.is_own(run.run_id) or run.ended_at < now(_OTHERS_DAYS))
                if to_retry is None:
                    to_retry = await self.stored.query(lambda rows: rows.index.unreadable())
                while to_retry:
                    await self._add(to_retry.pop(0), is_first=False)
            except Exception as error:
                log.warning("the index is behind: %s", error, exc_info=not isinstance(error, Refused | ActorError))
                await anyio.sleep(_AFTER_FAULT_S)
            await anyio.sleep(_ROUND_S)

    async def add_own(self) -> None:
        """What cannot be added now is left to the next process."""
        with suppress(Refused, ActorError):
            await self.catch_up(lambda run: self.is_own(run.run_id))

    async def catch_up(self, wanted: Callable[[Unindexed], object] = bool) -> None:
        """With each run that is wanted go the others of its repository, so that its history is told in order."""
        waiting, expired = await self.stored.query(lambda rows: (rows.index.unindexed(), rows.index.expired(now())))
        keys = {each.repo_key for each in waiting if wanted(each)}
        for each in waiting:
            if each.repo_key in keys:
                async with self._turn:
                    if await self.stored.query(partial(_is_waiting, each.run_id)):
                        await self._add(each.run_id)
        for key in expired:
            await self.keeper.ask(Decide(expired=(key,)), timeout_s=ANSWER_S)

    async def _add(self, run_id: str, is_first: bool = True) -> None:
        """A run that cannot be added must not hold up the others."""
        (status,) = await self.stored.find(Selection(run_id=run_id))
        try:
            add = AddRun(status, await read_ended(self.stored, status))
            try:
                await self.keeper.ask(add, timeout_s=ANSWER_S)
            except Crashed:  # twice, and this run is the cause
                await self.keeper.ask(add, timeout_s=ANSWER_S)
        except (Passing, TimedOut, Stopped):
            raise
        except Exception as error:
            if is_first:
                log.warning("the index lacks what this run found: %s", error, extra={"run_id": run_id})
                await self.keeper.ask(AddRun(status, None), timeout_s=ANSWER_S)
