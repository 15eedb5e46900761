"""A model server on loopback that speaks all three protocols and answers from a script.

    def script(request: Request) -> Answer | Error:      # or async
        return Answer(calls=[Call("read_file", {"path": "app.py"})])

    with ModelServer(script) as server:
        ...  # --model compatible:NAME --model-url server.url; the same address serves anthropic: and openai:

A script that raises is answered with a 400, and its exception is raised again when the block ends.
"""

import asyncio
import hashlib
import inspect
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

import orjson
from aiohttp import web

from bench.model_wire import ERRORS, STREAMS, Answer, Call, Error, Request, Result, Turn, error_of, read_request

__all__ = ["PROTOCOLS", "Answer", "Call", "Error", "ModelServer", "Request", "Result", "Script", "Turn", "error_of"]

Script = Callable[[Request], Answer | Error | Awaitable[Answer | Error]]
PROTOCOLS = ("anthropic", "openai", "compatible")
_PATHS = {"/v1/messages": "anthropic", "/v1/responses": "openai", "/v1/chat/completions": "compatible"}


@dataclass
class PromptCache:
    """A cache of the Messages protocol, with no expiry. An entry can be read once its request's reply has begun."""

    input_bytes: int = 0
    repeated_bytes: int = 0
    _entries: set[bytes] = field(default_factory=set)

    def read(self, request: Request) -> list[bytes]:
        """Count a request as it arrives. Gives the entries that it will write."""
        prefix, length, repeated, marked = hashlib.sha256(), 0, 0, []
        for block in _blocks(request):
            content = orjson.dumps({key: value for key, value in block.items() if key != "cache_control"})
            prefix.update(content)
            length += len(content)
            if prefix.digest() in self._entries:
                repeated = length
            if "cache_control" in block:
                marked.append(prefix.digest())
        self.input_bytes += length
        self.repeated_bytes += repeated
        return marked

    def write(self, entries: list[bytes]) -> None:
        self._entries.update(entries)


def _blocks(request: Request) -> Iterator[dict]:
    """In the order in which a server caches them."""
    yield from request.json.get("tools", ())
    yield from request.json.get("system", ())
    for message in request.json["messages"]:
        yield from message["content"]


class ModelServer:
    """Runs on a thread of its own, where the script runs too: a script that waits should be async."""

    def __init__(
        self, script: Script, *, record: bool = True, cache: PromptCache | None = None, address: str = "127.0.0.1"
    ) -> None:
        self._address = address
        self._cache = cache
        self.script = script
        self.requests: list[Request] = []  # stays empty without `record`
        self.served = 0
        self.in_flight = 0
        self.in_flight_max = 0
        self.url = ""
        self._record = record
        self._numbers = itertools.count(1)
        self._crash: Exception | None = None

    def __enter__(self) -> "ModelServer":
        ready: Future[int] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        self.url = f"http://{self._address}:{ready.result(30)}/v1"
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(30)
        if self._crash:
            raise self._crash

    async def _serve(self, ready: Future[int]) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        await web.TCPSite(runner, self._address, 0, backlog=1024).start()
        ready.set_result(runner.addresses[0][1])
        await self._stop.wait()
        await runner.cleanup()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        if http.path not in _PATHS:
            return web.Response(status=404, text="Not Found")
        headers = {name.lower(): value for name, value in http.headers.items()}
        request = read_request(_PATHS[http.path], await http.content.read(), headers, time.monotonic())
        request.query = dict(http.query)
        entries = self._cache.read(request) if self._cache and not request.is_preflight else []
        self.served += 1
        if self._record:
            self.requests.append(request)
        self.in_flight += 1
        self.in_flight_max = max(self.in_flight_max, self.in_flight)
        try:
            answer = await self._ask(request)
            if isinstance(answer, Answer):
                if answer.delay_s:
                    await asyncio.sleep(answer.delay_s)
                if self._cache:
                    self._cache.write(entries)
                return await self._stream(http, request, answer)
            body = answer.body if answer.body is not None else ERRORS[request.protocol](answer)
            encoded = body if isinstance(body, bytes) else orjson.dumps(body)
            headers = {"content-type": "application/json"} | dict(answer.headers)
            return web.Response(status=answer.status, body=encoded, headers=headers)
        finally:
            self.in_flight -= 1

    async def _ask(self, request: Request) -> Answer | Error:
        try:
            answer = self.script(request)
            return await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            self._crash = self._crash or error
            return Error(400, f"the script crashed: {error!r}")

    async def _stream(self, http: web.BaseRequest, request: Request, answer: Answer) -> web.StreamResponse:
        number = next(self._numbers)
        calls = [replace(call, id=call.id or f"call_{number}_{index}") for index, call in enumerate(answer.calls)]
        content, ending = STREAMS[request.protocol](request, replace(answer, calls=calls), number)
        body = b"".join(map(_event, content if answer.fault else content + ending))
        if answer.fault in (None, "unfinished"):
            return web.Response(body=body, content_type="text/event-stream")
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(http)
        await response.write(body)
        if answer.fault == "stall":
            await asyncio.Event().wait()
        if http.transport:
            http.transport.close()
        return response


def _event(data: dict | bytes) -> bytes:
    if isinstance(data, bytes):
        return b"data: %s\n\n" % data
    name = b"event: %s\n" % data["type"].encode() if "type" in data else b""
    return b"%sdata: %s\n\n" % (name, orjson.dumps(data))
