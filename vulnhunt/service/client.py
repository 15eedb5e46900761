"""The daemon's client, for asyncio and trio.

    async with Client() as client:
        (run,) = await client.submit(Order(target="/srv/checkouts/shop"))
        async for news in client.follow(run.run_id):
            print(news.text)

Every request can be repeated without harm, so the client rides out a restart of the daemon or its database.
"""

import math
import secrets
from collections.abc import AsyncGenerator
from os import PathLike, fspath
from typing import Self, TypeVar
from urllib.parse import quote, urlencode

import anyio
import httpx
import msgspec
from msgspec.structs import replace

from vulnhunt.errors import InputError
from vulnhunt.formats.run import RunStatus, Triage
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, Page, RepoQuery
from vulnhunt.method.index.rows import Decided, Finding, Overview, Repo
from vulnhunt.service import places
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import (
    ERRORS,
    Decision,
    Decisions,
    Failure,
    FindingRecord,
    Health,
    NoDatabase,
    ServiceError,
    TargetList,
    Unreachable,
    no_finding,
    no_run,
)
from vulnhunt.store.rows import News, Status

T = TypeVar("T")

_ANSWER_S = 60.0
_RETRY_S = 0.2
_DATABASE_S = 30.0  # enough for it to restart
_KINDS = {code: kind for kind, (code, _) in ERRORS.items()}


class Client:
    """Raises `InputError` for the caller's faults, and `ServiceError` for the daemon's.

    `patience_s` is how long a daemon that has answered before may be away. One that never has is `Unreachable` at once.
    """

    def __init__(self, socket: str | PathLike[str] | None = None, *, patience_s: float = 180.0) -> None:
        self.socket = fspath(socket or places.daemon_socket() or places.sockets()[0])
        self._patience_s = patience_s
        self._has_answered = False
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        # There is no TLS on a Unix socket, and loading certificates is most of the time that this would take.
        transport = httpx.AsyncHTTPTransport(uds=self.socket, verify=False, trust_env=False, limits=limits)
        self._http = httpx.AsyncClient(transport=transport, base_url="http://vulnhunt/v1", trust_env=False)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.move_on_after(2, shield=True):
            await self._http.aclose()

    async def submit(self, *orders: Order) -> tuple[Status, ...]:
        """If one order is bad, none is started. It returns once their snapshots are taken and they are stored."""
        keyed = [replace(each, idempotency_key=each.idempotency_key or secrets.token_hex(16)) for each in orders]
        return await self._call(tuple[Status, ...], "POST", "/audits", keyed, timeout_s=None)

    async def status(self, run_id: str) -> Status:
        return await self._call(Status, "GET", _run(run_id))

    async def runs(
        self, *, run_status: RunStatus | None = None, before: str | None = None, limit: int = 100
    ) -> tuple[Status, ...]:
        """Newest first. For the next page, give the last run's id as `before`."""
        given = {"run_status": run_status, "before": before, "limit": limit}
        query = httpx.QueryParams({name: value for name, value in given.items() if value is not None})
        return await self._call(tuple[Status, ...], "GET", f"/audits?{query}")

    async def follow(self, run_id: str, after: int = 0) -> AsyncGenerator[News]:
        """The run's news after that sequence number, until it has ended."""
        while True:
            response = await self._open("GET", f"{_run(run_id)}/events?after={after}", timeout_s=None)
            try:
                rest = b""
                async for chunk in response.aiter_bytes():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for news in (_decode(line, News) for line in lines):
                        after = news.seq
                        yield news
                return
            except httpx.TransportError:
                await anyio.sleep(_RETRY_S)
            finally:
                await response.aclose()

    async def wait(self, run_id: str) -> Status:
        """Until the run has ended."""
        async for _ in self.follow(run_id):
            pass
        return await self.status(run_id)

    async def cancel(self, run_id: str) -> Status:
        """Once this returns, the run has ended or can only end as cancelled. Its report may still be to come."""
        return await self._call(Status, "POST", f"{_run(run_id)}/cancel")

    async def files(self, run_id: str) -> tuple[str, ...]:
        return await self._call(tuple[str, ...], "GET", f"{_run(run_id)}/files")

    async def read(self, run_id: str, path: str) -> AsyncGenerator[bytes]:
        response = await self._open("GET", f"{_run(run_id)}/files/{quote(path)}")
        try:
            async for chunk in response.aiter_bytes():
                yield chunk
        except httpx.TransportError:
            raise Unreachable(f"The daemon went away while it sent {path} of run {run_id}.") from None
        finally:
            await response.aclose()

    async def decide(self, decision: Decision) -> Triage:
        return await self._call(Triage, "POST", "/triage", decision, timeout_s=None)

    async def decide_all(self, decisions: Decisions) -> tuple[Decided, ...]:
        """All or none. Gives each as it then stands."""
        return await self._call(tuple[Decided, ...], "POST", "/decisions", decisions, timeout_s=None)

    async def overview(self, query: OverviewQuery | None = None) -> Overview:
        return await self._call(Overview, "GET", f"/overview?{_encoded(query)}")

    async def findings(self, query: FindingQuery | None = None) -> Page[Finding]:
        """For the next page, give this one's `next` as `after`."""
        return await self._page(tuple[Finding, ...], f"/findings?{_encoded(query)}")

    async def finding(self, finding_id: str) -> FindingRecord:
        if not (finding_id.isascii() and finding_id.isalnum()) or len(finding_id) > 100:
            raise no_finding(finding_id)
        return await self._call(FindingRecord, "GET", f"/findings/{finding_id}")

    async def repos(self, query: RepoQuery | None = None) -> Page[Repo]:
        return await self._page(tuple[Repo, ...], f"/repos?{_encoded(query)}")

    async def decisions(self, query: DecisionQuery | None = None) -> Page[Decided]:
        return await self._page(tuple[Decided, ...], f"/decisions?{_encoded(query)}")

    async def list_targets(self, listed: TargetList) -> None:
        """They replace the caller's list of that name."""
        await self._open("PUT", "/targets", listed, stream=False)

    async def _page(self, kind: type[tuple[T, ...]], path: str) -> Page[T]:
        response = await self._open("GET", path, stream=False)
        link = response.links.get("next", {}).get("url", "")
        return Page(_decode(response.content, kind), httpx.URL(link).params.get("after"))

    async def drain(self, host: str, *, undo: bool = False) -> None:
        """Have that daemon of a shared database finish its runs and take no more. For operators."""
        await self._open("POST", f"/hosts/{quote(host, safe='')}/{'undrain' if undo else 'drain'}", stream=False)

    async def health(self) -> Health:
        return await self._call(Health, "GET", "/health")

    async def _call(
        self, kind: type[T], method: str, path: str, body: object = None, timeout_s: float | None = _ANSWER_S
    ) -> T:
        return _decode((await self._open(method, path, body, timeout_s, stream=False)).content, kind)

    async def _open(
        self, method: str, path: str, body: object = None, timeout_s: float | None = _ANSWER_S, *, stream: bool = True
    ) -> httpx.Response:
        try:
            content = None if body is None else msgspec.json.encode(body)
        except UnicodeEncodeError:
            raise InputError("A path that is not UTF-8 cannot be sent to the daemon. Use --local.") from None
        request = self._http.build_request(method, path, content=content, timeout=timeout_s)
        deadline = math.inf
        while True:
            try:
                response = await self._http.send(request, stream=stream)
                self._has_answered = True
                if response.is_success:
                    return response
                if not isinstance(error := _error(response.status_code, await response.aread()), Unreachable):
                    raise error
            except httpx.TransportError as broken:
                self._has_answered |= not isinstance(broken, httpx.ConnectError | httpx.TimeoutException)
                error = Unreachable(f"The daemon does not answer on {self.socket}. Runs that it has accepted are kept.")
            patience_s = min(self._patience_s, _DATABASE_S) if isinstance(error, NoDatabase) else self._patience_s
            deadline = min(deadline, anyio.current_time() + patience_s)
            if not self._has_answered or anyio.current_time() >= deadline:
                raise error
            await anyio.sleep(_RETRY_S)


def _run(run_id: str) -> str:
    if not (run_id.isascii() and run_id.replace("-", "").isalnum()) or len(run_id) > 100:
        raise no_run(run_id)
    return f"/audits/{run_id}"


def _encoded(query: msgspec.Struct | None) -> str:
    return urlencode(msgspec.to_builtins(query or {}), doseq=True, errors="replace")


def _decode(content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.DecodeError as error:
        raise ServiceError(f"The daemon's answer cannot be read ({error}). Is it of another version?") from None


def _error(status: int, content: bytes) -> Exception:
    try:
        problem = msgspec.json.decode(content, type=Failure).error
    except msgspec.DecodeError:
        return ServiceError(f"The daemon answered with HTTP status {status}.")
    return _KINDS.get(problem.code, InputError if status == 413 else ServiceError)(problem.message)
