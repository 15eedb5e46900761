"""The pages' listener: who may ask, and how an error is shown."""

import hmac
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from vulnhunt.errors import InputError
from vulnhunt.service.interface import Service
from vulnhunt.service.listener import QUIET
from vulnhunt.service.protocol import ERRORS
from vulnhunt.ui.pages import Pages

_ADDRESS = "127.0.0.1"
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d{1,5})?")  # any port, so that ssh can forward it
_FORM_BYTES_MAX = 100_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; form-action 'self'; "
    "base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@asynccontextmanager
async def serving(service: Service, source: str, port: int) -> AsyncIterator[str]:
    """Gives the first page's address. `source` says on each page whose answers these are."""
    # The token starts each path. A cookie would also go to any other user's server on this host.
    token = secrets.token_urlsafe(24)
    pages = Pages(service, source, f"/{token}")

    async def answer(request: web.BaseRequest) -> web.StreamResponse:
        if refusal := _refusal(request, token):
            response = web.Response(status=403, text=refusal)
        else:
            try:
                response = await pages.answer(request.clone(client_max_size=_FORM_BYTES_MAX))
            except tuple(ERRORS) as error:
                status = next(status for kind, (_, status) in ERRORS.items() if isinstance(error, kind))
                response = pages.page("error", status, message=str(error))
        response.headers.update(_HEADERS)
        return response

    try:
        listener = socket.create_server((_ADDRESS, port))
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Name another with --port.") from None
    with listener:
        await (
            runner := web.ServerRunner(web.Server(answer, access_log=None, logger=QUIET), shutdown_timeout=1)
        ).setup()
        try:
            await web.SockSite(runner, listener).start()
            yield f"http://{_ADDRESS}:{listener.getsockname()[1]}/{token}/"
        finally:
            await runner.cleanup()


def _refusal(request: web.BaseRequest, token: str) -> str:
    host, headers = request.headers.get("Host", ""), request.headers
    if not _OWN_HOST.fullmatch(host):
        return "These pages answer only to the names 127.0.0.1 and localhost."
    follows_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    is_foreign = headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin") and not follows_link
    if is_foreign or headers.get("Origin", f"http://{host}") != f"http://{host}":
        return "Another site may not use these pages."
    given = request.raw_path.removeprefix("/").partition("/")[0]
    if not hmac.compare_digest(given.encode(errors="replace"), token.encode()):
        return "The address lacks the token. Use the whole address that `vulnhunt ui` printed; it is new at each start."
    return ""
