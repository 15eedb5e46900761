"""One request and its reply, within a deadline and a size limit. Nothing here retries."""

import math
from collections.abc import Callable

import anyio
import orjson
from msgspec.structs import replace

from vulnhunt.formats.run import Usage
from vulnhunt.models.endpoints import Endpoint
from vulnhunt.models.events import EventSplitter
from vulnhunt.models.interface import Failure, Model, Prompt, Reply
from vulnhunt.models.pricing import BYTES_PER_TOKEN, estimate_tokens, priced
from vulnhunt.models.protocols import WIRES, request_body
from vulnhunt.models.rejections import Rejection, classify
from vulnhunt.models.transport import Response, Transport, TransportError
from vulnhunt.models.wire import StreamError

_ERROR_BYTES_MAX = 64 << 10
_REPLY_BYTES_BASE = 4 << 20
_REPLY_BYTES_PER_TOKEN = 512  # each token may come in an event of its own
_STALE_S = 5.0  # a connection that closes this soon, with no answer, had been dropped by the server while idle
_LINGER_S = 5.0  # for the usage and the end of the body, once the reply itself has ended
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError)


class _Broken(Exception):
    """The reply cannot be used, though the model may have worked on it."""


class Exchange:
    def __init__(self, model: Model, prompt: Prompt, endpoint: Endpoint, on_begin: Callable[[], None]) -> None:
        self._model = model
        self._prompt = prompt
        self._endpoint = endpoint
        self._on_begin: Callable[[], None] | None = on_begin
        self._reader = WIRES[model.protocol].reader(model)
        self._started = anyio.current_time()
        self._deadline = self._started + model.timeout_s
        self._scope = anyio.CancelScope()
        self._answered = False

    async def run(self, transport: Transport) -> Reply | Failure | Rejection:
        endpoint, reader = self._endpoint, self._reader
        body = request_body(replace(self._model, body=endpoint.body), self._prompt)
        self._allow(self._model.idle_timeout_s)
        try:
            with self._scope:
                async with transport.post(endpoint.url_with_query, endpoint.headers, body) as response:
                    self._answered = True
                    if response.status != 200:
                        return await _rejection(response)
                    await self._read(response)
        except TransportError as error:
            if not error.sent or (not self._answered and anyio.current_time() - self._started < _STALE_S):
                return Rejection("unreachable", f"no answer from {endpoint.url}: {error}")
            if not reader.ended:
                return self._broken(f"the connection broke: {error}")
        except StreamError as error:
            rejection = classify(200, {}, error.body)
            if not reader.began and reader.usage is None:
                return rejection
            if rejection.kind == "refused" or rejection.kind == "overflow":
                reader.stop = rejection.kind, rejection.explanation
            return self._broken(rejection.detail)
        except _Broken as error:
            return self._broken(str(error))
        return self._result() if reader.ended else self._broken(self._why_unfinished())

    def _allow(self, seconds: float) -> None:
        self._scope.deadline = min(self._deadline, anyio.current_time() + seconds)

    async def _read(self, response: Response) -> None:
        bytes_max = _REPLY_BYTES_BASE + _REPLY_BYTES_PER_TOKEN * self._model.output_tokens
        content_type = response.headers.get("content-type", "")
        streamed = "json" not in content_type and "html" not in content_type
        splitter, whole, size = EventSplitter(), bytearray(), 0
        async for chunk in response.chunks:
            if (size := size + len(chunk)) > bytes_max:
                raise _Broken(f"the reply is over {bytes_max:,} bytes")
            if not self._reader.ended:
                self._allow(self._model.idle_timeout_s)
            if streamed:
                self._feed(splitter.feed(chunk), self._reader.feed)
            else:
                whole += chunk
        if streamed:
            self._feed(splitter.feed(b"\n\n"), self._reader.feed)
        else:
            self._feed([bytes(whole)], self._reader.feed_whole)

    def _feed(self, events: list[bytes], feed: Callable[..., None]) -> None:
        had_ended = self._reader.ended
        try:
            for data in events:
                if data and data != b"[DONE]":
                    feed(orjson.loads(data))
        except _MALFORMED:
            raise _Broken(self._off_protocol()) from None
        if self._reader.began and self._on_begin:
            self._on_begin()
            self._on_begin = None
        if self._reader.ended and not had_ended:
            self._allow(min(_LINGER_S, self._model.idle_timeout_s))

    def _off_protocol(self) -> str:
        return f"the reply from {self._endpoint.url} is cut short or not in the {self._model.protocol} protocol"

    def _why_unfinished(self) -> str:
        if not self._scope.cancelled_caught:
            return "the stream ended without its last event"
        if self._scope.deadline >= self._deadline:
            return f"the reply took over {self._model.timeout_s:g} s (timeout_s)"
        return f"the server sent nothing for {self._model.idle_timeout_s:g} s (idle_timeout_s)"

    def _result(self) -> Reply | Failure:
        reader = self._reader
        if reader.stop and reader.usage:
            return Failure(*reader.stop, priced(self._model, reader.usage))
        if reader.stop:
            return self._broken(reader.stop[1])
        try:
            turn = reader.turn()
        except _MALFORMED:
            return self._broken(self._off_protocol())
        usage = reader.usage
        if usage is None or (not usage.output_tokens and (turn.text or turn.calls)):
            usage = self._estimate(math.ceil(len(turn.raw) / BYTES_PER_TOKEN))
        return Reply(self._endpoint.without_key(turn), priced(self._model, usage))

    def _broken(self, detail: str) -> Failure:
        """Reasoning is billed unseen, so a reply that was never counted is taken at the output limit."""
        kind, detail = self._reader.stop or ("interrupted", detail)
        return Failure(kind, detail, priced(self._model, self._estimate(self._model.output_tokens)))

    def _estimate(self, output_tokens: int) -> Usage:
        known = self._reader.usage or Usage(requests=1, input_tokens=estimate_tokens(self._prompt))
        return replace(known, output_tokens=min(output_tokens, self._model.output_tokens), estimated=True)


async def _rejection(response: Response) -> Rejection:
    body = b""
    with anyio.move_on_after(_LINGER_S):
        try:
            async for chunk in response.chunks:
                if len(body := body + chunk) > _ERROR_BYTES_MAX:
                    break
        except Exception:  # whatever became of the body, the status stands
            pass
    if 300 <= response.status < 400:
        body = b"a redirect, which is not followed because the key would go with it"
    return classify(response.status, response.headers, body[:_ERROR_BYTES_MAX])
