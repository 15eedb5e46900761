"""The socket's routes. Each asks the caller's `LocalService`, so none can forget whose request it is.

They run on the socket's own thread: see `relay`.
"""

import logging
import re
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias, TypeVar

import anyio
import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec import Struct
from msgspec.structs import fields, replace

from vulnhunt.errors import InputError, suggestion
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, Page, RepoQuery
from vulnhunt.service.access import Rules
from vulnhunt.service.local import LocalService
from vulnhunt.service.metrics import CONTENT_TYPE, exposition
from vulnhunt.service.openapi import description
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import (
    ERRORS,
    Decision,
    Decisions,
    NewsQuery,
    Orders,
    RunQuery,
    TargetList,
)
from vulnhunt.service.relay import Relay
from vulnhunt.service.runtime import Runtime
from vulnhunt.source.access import Reader

T = TypeVar("T", bound=Struct)
Route: TypeAlias = Callable[..., Awaitable[web.StreamResponse]]

BODY_BYTES_MAX = 4 << 20
_USER_BODIES_MAX = 8  # being read at once, which bounds the memory that half-sent ones hold
_RUN = r"/v1/audits/([\w-]{1,100})"

log = logging.getLogger(__name__)


class _Rejected(Exception):
    def __init__(self, status: int, code: str, message: str, **headers: str) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class Api:
    def __init__(self, runtime: Runtime, rules: Rules, relay: Relay) -> None:
        self._relay = relay
        self._runtime = runtime
        self._rules = rules
        self._request_s = runtime.config.fleet.request_s
        self._reading: dict[str, anyio.Semaphore] = {}
        self._answered = Counter[int]()
        routes: dict[str, dict[str, Route]] = {
            _RUN: {"GET": self._status},
            "/v1/audits": {"GET": self._list, "POST": self._submit},
            f"{_RUN}/events": {"GET": self._events},
            f"{_RUN}/cancel": {"POST": self._cancel},
            f"{_RUN}/files": {"GET": self._files},
            f"{_RUN}/files/(.+)": {"GET": self._file},
            "/v1/triage": {"POST": self._triage},
            "/v1/overview": {"GET": self._overview},
            "/v1/findings": {"GET": self._findings},
            r"/v1/findings/(\w{1,100})": {"GET": self._finding},
            "/v1/repos": {"GET": self._repos},
            "/v1/decisions": {"GET": self._decisions, "POST": self._decide},
            "/v1/targets": {"PUT": self._targets},
            "/v1/hosts/(.+)/drain": {"POST": self._drain},
            "/v1/hosts/(.+)/undrain": {"POST": self._undrain},
            "/v1/health": {"GET": self._health},
            r"/v1/openapi\.json": {"GET": self._openapi},
            "/metrics": {"GET": self._metrics},
        }
        self._routes = [(re.compile(pattern, re.ASCII), methods) for pattern, methods in routes.items()]

    async def __call__(self, request: web.BaseRequest, peer: Reader) -> web.StreamResponse:
        try:
            response = await self._route(request, LocalService(self._runtime, (self._rules, self._rules.caller(peer))))
        except _Rejected as error:
            response = _error(error.status, error.code, str(error))
            response.headers.update(error.headers)
            response.force_close()
        except Exception as error:
            known = next((known for kind, known in ERRORS.items() if isinstance(error, kind)), None)
            if known is None:
                log.exception("a request failed", extra={"user": str(peer.uid)})
            code, status = known or ("internal", 500)
            response = _error(status, code, str(error) if known else "The daemon failed. Its log says how.")
        self._answered[response.status] += 1
        if not response.prepared:
            await self._send(request, response)
        return response

    async def _route(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        for pattern, methods in self._routes:
            if found := pattern.fullmatch(request.path):
                if request.method not in methods:
                    allowed = ", ".join(methods)
                    raise _Rejected(405, "method_not_allowed", f"This route takes {allowed}.", Allow=allowed)
                return await methods[request.method](request, service, *found.groups())
        raise _Rejected(404, "not_found", "There is no such route. Runs are under /v1/audits.")

    async def _submit(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        sent: Order | tuple[Order, ...] = _decode(await self._body(request, service), Order | Orders, Order)
        orders, many = ((sent,), False) if isinstance(sent, Order) else (sent, True)
        if (key := request.headers.get("Idempotency-Key")) is not None:
            if many or not 0 < len(key) <= 200 or not key.isascii() or orders[0].idempotency_key not in (None, key):
                raise InputError("Idempotency-Key takes 1 to 200 ASCII characters, for one order with no other key.")
            orders = (replace(orders[0], idempotency_key=key),)
        statuses = await self._relay(lambda: service.submit(*orders))
        return _json(statuses if many else statuses[0], 201)

    async def _list(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        page = _query(request, RunQuery)
        runs = await self._relay(lambda: service.runs(run_status=page.run_status, before=page.before, limit=page.limit))
        response = _json(runs)
        if len(runs) == page.limit:
            response.headers["Link"] = f'<{request.rel_url.update_query(before=runs[-1].run_id)}>; rel="next"'
        return response

    async def _status(self, _: web.BaseRequest, service: LocalService, run_id: str) -> web.StreamResponse:
        return _json(service.recent(run_id) or await self._relay(lambda: service.status(run_id)))

    async def _cancel(self, _: web.BaseRequest, service: LocalService, run_id: str) -> web.StreamResponse:
        status = await self._relay(lambda: service.cancel(run_id))
        log.info("cancellation asked for", extra={"run_id": run_id, "user": service.user})
        return _json(status)

    async def _events(self, request: web.BaseRequest, service: LocalService, run_id: str) -> web.StreamResponse:
        after = _query(request, NewsQuery).after
        await self._status(request, service, run_id)
        lines = (msgspec.json.encode(news) + b"\n" async for news in self._relay.each(service.follow(run_id, after)))
        return await self._stream(request, "application/x-ndjson", b"", lines)

    async def _files(self, _: web.BaseRequest, service: LocalService, run_id: str) -> web.StreamResponse:
        return _json(await self._relay(lambda: service.files(run_id)))

    async def _file(
        self, request: web.BaseRequest, service: LocalService, run_id: str, path: str
    ) -> web.StreamResponse:
        chunks = self._relay.each(service.read(run_id, path))
        return await self._stream(request, "application/octet-stream", await anext(chunks, b""), chunks)

    async def _triage(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        decision = _decode(await self._body(request, service), Decision, Decision)
        return _json(await self._relay(lambda: service.decide(decision)), 201)

    async def _overview(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        return _json(await self._relay(partial(service.overview, _query(request, OverviewQuery))))

    async def _findings(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        return _paged(request, await self._relay(partial(service.findings, _query(request, FindingQuery))))

    async def _finding(self, _: web.BaseRequest, service: LocalService, finding_id: str) -> web.StreamResponse:
        return _json(await self._relay(partial(service.finding, finding_id)))

    async def _repos(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        return _paged(request, await self._relay(partial(service.repos, _query(request, RepoQuery))))

    async def _decisions(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        return _paged(request, await self._relay(partial(service.decisions, _query(request, DecisionQuery))))

    async def _decide(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        decisions = _decode(await self._body(request, service), Decisions, Decisions)
        return _json(await self._relay(partial(service.decide_all, decisions)), 201)

    async def _targets(self, request: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        listed = _decode(await self._body(request, service), TargetList, TargetList)
        await self._relay(partial(service.list_targets, listed))
        return web.Response(status=204)

    async def _drain(self, _: web.BaseRequest, service: LocalService, host: str) -> web.StreamResponse:
        await self._relay(lambda: service.drain(host))
        return _json(await service.health())

    async def _undrain(self, _: web.BaseRequest, service: LocalService, host: str) -> web.StreamResponse:
        await self._relay(lambda: service.drain(host, undo=True))
        return _json(await service.health())

    async def _health(self, _: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        return _json(await service.health())

    async def _openapi(self, _: web.BaseRequest, __: LocalService) -> web.StreamResponse:
        return _json(description())

    async def _metrics(self, _: web.BaseRequest, service: LocalService) -> web.StreamResponse:
        async def measure() -> bytes:
            return await exposition(self._runtime, await service.health(), self._answered.copy())

        body = await self._relay(measure)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})

    async def _body(self, request: web.BaseRequest, service: LocalService) -> bytes:
        too_large = _Rejected(413, "too_large", f"A request's body is at most {BODY_BYTES_MAX >> 20} MiB.")
        if (request.content_length or 0) > BODY_BYTES_MAX:
            raise too_large
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        try:
            with anyio.fail_after(self._request_s):
                async with self._reading.setdefault(service.user, anyio.Semaphore(_USER_BODIES_MAX)):
                    while chunk := await request.content.readany():
                        body += chunk
                        if len(body) > BODY_BYTES_MAX:
                            raise too_large
        except TimeoutError:
            raise _Rejected(408, "too_slow", f"The body did not arrive within {self._request_s:g} s.") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise _Rejected(400, "invalid", "The body is malformed, or was cut short.") from None
        return bytes(body)

    async def _send(self, request: web.BaseRequest, response: web.StreamResponse) -> None:
        """Here, since aiohttp would wait for ever on a client that does not read."""
        try:
            with anyio.fail_after(self._request_s):
                await response.prepare(request)
                await response.write_eof()
        except (TimeoutError, ConnectionError):
            _hang_up(request)

    async def _stream(
        self, request: web.BaseRequest, kind: str, first: bytes, rest: AsyncGenerator[bytes]
    ) -> web.StreamResponse:
        """A stream that ends properly is whole. On any trouble the connection is cut, as for a client that lags."""
        response = web.StreamResponse(headers={"Content-Type": kind})
        try:
            async with aclosing(rest):
                chunk: bytes | None = first
                while chunk is not None:
                    with anyio.fail_after(self._request_s):
                        await response.prepare(request)
                        await response.write(chunk)
                    chunk = await anext(rest, None)
            await self._send(request, response)
        except Exception as error:
            if not isinstance(error, TimeoutError | ConnectionError):
                log.exception("a stream failed")
            _hang_up(request)
        return response


def _hang_up(request: web.BaseRequest) -> None:
    if request.transport is not None:
        request.transport.abort()


def _json(document: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(document) + b"\n", status=status, content_type="application/json")


def _paged(request: web.BaseRequest, page: Page[Any]) -> web.Response:
    response = _json(page.items)
    if page.next:
        response.headers["Link"] = f'<{request.rel_url.update_query(after=page.next)}>; rel="next"'
    return response


def _error(status: int, code: str, message: str) -> web.Response:
    return _json({"error": {"code": code, "message": message.encode(errors="replace").decode()}}, status)


def _decode(body: bytes, kind: Any, fields_of: type[Struct]) -> Any:
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        unknown = re.match(r"Object contains unknown field `(.{,200}?)`", str(error))
        hint = suggestion(unknown[1], fields_of.__struct_fields__) if unknown else ""
        raise InputError(f"In the request's body: {str(error)[:500]}.{hint}") from None


def _query(request: web.BaseRequest, kind: type[T]) -> T:
    """A field that holds several values is given once for each."""
    lists = {each.name for each in fields(kind) if each.default == ()}
    given = {name: request.query.getall(name) if name in lists else request.query[name] for name in request.query}
    try:
        return msgspec.convert(given, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"In the request's query: {str(error)[:500]}.") from None
