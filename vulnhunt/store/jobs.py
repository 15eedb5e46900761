"""Procrastinate's jobs, on a blocking connection of ours, so that they can change in our transactions."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from procrastinate.connector import BaseConnector
from procrastinate.manager import JobManager
from procrastinate.types import JobToDefer
from psycopg.types.json import Jsonb

from vulnhunt.store.postgres import PostgresDatabase

R = TypeVar("R")


class _Connector(BaseConnector):
    """Most of `JobManager` is async only. Through this it never waits, so it needs no event loop."""

    def __init__(self, db: PostgresDatabase) -> None:
        self._db = db

    async def execute_query_all_async(self, query: str, **arguments: Any) -> list[dict[str, Any]]:
        if jobs := arguments.get("jobs"):
            arguments["jobs"] = [tuple(JobToDefer._replace(each, args=Jsonb(each.args))) for each in jobs]  # type: ignore[arg-type]
        return self._db.named_rows(query, arguments)

    async def execute_query_one_async(self, query: str, **arguments: Any) -> dict[str, Any]:
        return (await self.execute_query_all_async(query, **arguments))[0]

    async def execute_query_async(self, query: str, **arguments: Any) -> None:
        await self.execute_query_all_async(query, **arguments)


def manager(db: PostgresDatabase) -> JobManager:
    """Give each of its calls to `at_once`."""
    return JobManager(_Connector(db))


def at_once(call: Coroutine[Any, Any, R]) -> R:
    try:
        call.send(None)
    except StopIteration as returned:
        result: R = returned.value
        return result
    call.close()
    raise AssertionError("Procrastinate waited for an event loop")
