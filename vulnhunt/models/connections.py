"""The transport over aiohttp, which takes a fraction of httpx's CPU for a request."""

import io
import ipaddress
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http import HttpProcessingError

from vulnhunt.models.transport import Response, TransportError

_HEADER_BYTES_MAX = 64 << 10
_UNSENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.NonHttpUrlClientError,
    ValueError,
)


class Connections:
    """It keeps no cookies, reads no .netrc and follows no redirects."""

    def __init__(self) -> None:
        self._routes: dict[str, tuple[str | None, ssl.SSLContext | bool]] = {}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=30),
            timeout=aiohttp.ClientTimeout(total=None, connect=10),  # the gateway keeps the other deadlines
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept",),
            # Raw bytes: no compression is asked for, and none is undone, so a size limit means what it says.
            auto_decompress=False,
            max_field_size=_HEADER_BYTES_MAX,
        )

    @asynccontextmanager
    async def post(self, url: str, headers: Mapping[str, str], body: bytes) -> AsyncIterator[Response]:
        try:
            proxy, tls = self._routes.get(url) or self._routes.setdefault(url, self._route(url))
        except (OSError, ValueError) as error:
            raise TransportError(f"the address, proxy or CA settings are unusable: {error}", sent=False) from None
        # aiohttp warns of a large body that is given as bytes.
        data = body if len(body) <= aiohttp.payload.TOO_LARGE_BYTES_BODY else io.BytesIO(body)
        try:
            response = await self._session.post(
                url, headers=headers, data=data, proxy=proxy, ssl=tls, allow_redirects=False
            )
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise TransportError(_why(error), sent=not isinstance(error, _UNSENT)) from None
        try:
            async with aclosing(_chunks(response)) as chunks:
                yield Response(response.status, response.headers, chunks)
        finally:
            response.release()  # which closes the connection unless the reply was read to its end

    async def aclose(self) -> None:
        await self._session.close()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        import httpx

        return httpx.create_ssl_context()  # certifi's authorities, unless SSL_CERT_FILE or SSL_CERT_DIR names others

    def _route(self, url: str) -> tuple[str | None, ssl.SSLContext | bool]:
        proxy = _proxy_for(url)
        if proxy and urlsplit(proxy).scheme not in ("http", "https"):
            raise ValueError("a proxy's address must start with http:// or https://")
        # Loading the CA bundle is slow, and plain HTTP never uses it.
        return proxy, self._tls if urlsplit(url).scheme == "https" or proxy else True


async def _chunks(response: aiohttp.ClientResponse) -> AsyncGenerator[bytes]:
    try:
        while chunk := await response.content.readany():
            yield chunk
    except (aiohttp.ClientError, HttpProcessingError, OSError) as error:
        raise TransportError(_why(error)) from None


def _why(error: Exception) -> str:
    """Never with an address that aiohttp quotes whole: a proxy's may hold a password."""
    if isinstance(error, aiohttp.ClientResponseError):
        by_proxy = isinstance(error, aiohttp.ClientHttpProxyError)
        return f"the proxy answered {error.status} {error.message}" if by_proxy else f"not HTTP: {error.message}"
    if isinstance(error, aiohttp.InvalidURL):
        return "the address or the proxy's is not a URL"
    return str(error) or type(error).__name__


def _proxy_for(url: str) -> str | None:
    target = urlsplit(url)
    try:
        local = ipaddress.ip_address(target.hostname or "").is_loopback
    except ValueError:
        local = target.hostname == "localhost"
    if local or urllib.request.proxy_bypass(target.netloc):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(target.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy
