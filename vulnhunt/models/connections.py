"""The transport over httpx. Only this module imports it."""

import ipaddress
import ssl
import urllib.request
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import Any, cast

import anyio
import httpx

from vulnhunt.models.transport import Response, TransportError

_TIMEOUTS = {"timeout": httpx.Timeout(None, connect=10.0).as_dict()}  # the gateway keeps the other deadlines
_LIMITS = httpx.Limits(max_connections=1, keepalive_expiry=30.0)
_UNSENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.LocalProtocolError)


class Connections:
    """One pool per request in flight, reused last in, first out.

    httpx looks at every connection of a pool on each request, so its cost grows with the pool. Bare transports also
    keep no cookies, read no .netrc and follow no redirects.
    """

    def __init__(self) -> None:
        self._urls: dict[str, httpx.URL] = {}
        self._idle: defaultdict[str, list[httpx.AsyncHTTPTransport]] = defaultdict(list)
        self._all: list[httpx.AsyncHTTPTransport] = []

    @asynccontextmanager
    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> AsyncIterator[Response]:
        try:
            target = self._urls.get(url) or self._urls.setdefault(url, httpx.URL(url))
            pool = self._idle[url].pop() if self._idle[url] else self._open(target)
        except (httpx.InvalidURL, OSError, ValueError, ImportError) as error:
            raise TransportError(f"the address, proxy or CA settings are unusable: {error}", sent=False) from None
        try:
            request = httpx.Request("POST", target, headers=headers, content=body, extensions=_TIMEOUTS)
            response = await pool.handle_async_request(request)
            try:
                # Raw bytes: no compression is asked for, and none is undone, so a size limit means what it says.
                async with aclosing(cast(Any, response.aiter_raw())) as chunks:
                    yield Response(response.status_code, response.headers, chunks)
            finally:
                if not response.is_closed:
                    with anyio.move_on_after(1, shield=True):
                        await response.aclose()
        except (httpx.HTTPError, OSError, anyio.BrokenResourceError, anyio.EndOfStream) as error:
            raise TransportError(str(error) or type(error).__name__, sent=not isinstance(error, _UNSENT)) from None
        finally:
            self._idle[url].append(pool)

    async def aclose(self) -> None:
        while self._all:
            await self._all.pop().aclose()
        self._idle.clear()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    def _open(self, target: httpx.URL) -> httpx.AsyncHTTPTransport:
        proxy = _proxy_for(target)
        # Loading the CA bundle is slow. A context without one is never used for plain HTTP, and would trust nobody.
        tls = self._tls if target.scheme == "https" or proxy else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._all.append(httpx.AsyncHTTPTransport(verify=tls, limits=_LIMITS, proxy=proxy))
        return self._all[-1]


def _proxy_for(target: httpx.URL) -> str | None:
    try:
        local = ipaddress.ip_address(target.host).is_loopback
    except ValueError:
        local = target.host == "localhost"
    if local or urllib.request.proxy_bypass(target.netloc.decode()):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(target.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
