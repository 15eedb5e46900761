"""The little that the gateway needs of HTTP, so that a simulation can stand in for the network."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol


class TransportError(Exception):
    """The connection failed or broke. `sent` is false only if the server cannot have seen the request."""

    def __init__(self, detail: str, *, sent: bool = True) -> None:
        super().__init__(detail)
        self.sent = sent


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]  # looked up in lower case
    chunks: AsyncIterator[bytes]


class Transport(Protocol):
    def post(self, url: str, headers: Mapping[str, str], body: bytes) -> AbstractAsyncContextManager[Response]:
        """Send one request and follow no redirect. Leaving the block ends it. Raises `TransportError`."""

    async def aclose(self) -> None:
        """Close the connections. A later request opens new ones."""
