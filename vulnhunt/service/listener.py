"""The socket's connections: whose each is, how many one user may have, and how long it may say nothing."""

import asyncio
import logging
import os
import pwd
import socket
import stat
import struct
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.lowlevel
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from vulnhunt.errors import InputError
from vulnhunt.service import places
from vulnhunt.source.access import Reader

CONNECTIONS_MAX = 8192
USER_CONNECTIONS_MAX = 1024
STRANGER_CONNECTIONS_MAX = 8  # for a user who is not served, and is only told so
_SO_PEERGROUPS = 59
_CLOSE_S = 10.0

# aiohttp logs a traceback for each malformed request, with which any client could fill the journal.
QUIET = logging.Logger("aiohttp", logging.CRITICAL)


@dataclass
class _Connection:
    peer: Reader
    transport: asyncio.Transport
    work: anyio.CancelScope | None = None


Handler = Callable[[web.BaseRequest, Reader], Awaitable[web.StreamResponse]]


def peer_of(connection: socket.socket) -> Reader:
    """As the kernel recorded it when the peer connected."""
    _, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        packed = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)
        groups = [each for (each,) in struct.iter_unpack("I", packed)]
    except OSError:  # more than the 256 groups that Python can ask for
        groups = []
        with suppress(KeyError):
            groups = os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    return Reader(uid, (gid, *groups))


class _Server(web.Server):
    """aiohttp's own cancellation would cut through shielded clean-up, so requests end through anyio's scopes."""

    def __init__(self, handle: Handler, serves: Callable[[Reader], bool], request_s: float) -> None:
        super().__init__(
            self._answer,
            access_log=None,
            logger=QUIET,
            keepalive_timeout=request_s,  # it also bounds the wait for a request's head
            lingering_time=min(request_s, 2),
            auto_decompress=False,
        )
        self._handle = handle
        self._serves = serves
        self.open: dict[web.RequestHandler, _Connection] = {}
        self._working: set[anyio.Event] = set()
        self._by_user = Counter[int]()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        peer = peer_of(transport.get_extra_info("socket"))
        most = USER_CONNECTIONS_MAX if self._serves(peer) else STRANGER_CONNECTIONS_MAX
        if len(self.open) >= CONNECTIONS_MAX or self._by_user[peer.uid] >= most:
            # Not at once: aiohttp is about to start a task that expects the connection to be there.
            asyncio.get_running_loop().call_soon(transport.abort)
        else:
            self._by_user[peer.uid] += 1
            self.open[handler] = _Connection(peer, transport)

    def connection_lost(self, handler: web.RequestHandler, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if connection := self.open.pop(handler, None):
            self._by_user[connection.peer.uid] -= 1
            if connection.work:
                connection.work.cancel()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if connection := self.open.get(request.protocol):
            self._working.add(done := anyio.Event())
            try:
                with anyio.CancelScope() as connection.work:
                    return await self._handle(request, connection.peer)
            finally:
                self._working.remove(done)
                done.set()
        return web.Response(status=503)  # to nobody

    async def hang_up(self) -> None:
        for connection in list(self.open.values()):
            connection.transport.abort()
        await anyio.lowlevel.checkpoint()
        for done in list(self._working):
            await done.wait()


@contextmanager
def listening(
    listener: socket.socket, handle: Handler, serves: Callable[[Reader], bool], request_s: float
) -> Iterator[None]:
    """`handle` is called on a thread and loop of their own."""

    @asynccontextmanager
    async def accepting() -> AsyncIterator[None]:
        server = _Server(handle, serves, request_s)
        # Not the Unix variant, which from Python 3.13 removes the socket's file even when it is systemd's.
        sockets = await asyncio.get_running_loop().create_server(server, sock=listener, backlog=socket.SOMAXCONN)
        try:
            yield
        finally:
            sockets.close()
            with anyio.move_on_after(_CLOSE_S, shield=True):
                await server.hang_up()

    # Closed as if all were well, since an error or cancellation of this loop means nothing on that one.
    with closing(ExitStack()) as opened:
        portal = opened.enter_context(start_blocking_portal(name="socket"))
        opened.enter_context(portal.wrap_async_context_manager(accepting()))
        yield


@contextmanager
def bound(path: Path, mode: int, group: int | None) -> Iterator[socket.socket]:
    """Nobody can connect before it listens, and by then its owner and mode are set."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if not path.parent.is_dir():
                path.parent.mkdir(parents=True)
                path.parent.chmod(0o700 if mode == 0o600 else 0o755)
            if os.path.lexists(path):
                if not stat.S_ISSOCK(path.lstat().st_mode) or places.answers(path):
                    raise InputError(f"{path} is in use. Stop the daemon that has it, or set VULNHUNT_SOCKET.")
                path.unlink()
            listener.bind(str(path))
            if group is not None:
                os.chown(path, -1, group)
            path.chmod(mode)
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            raise InputError(f"Cannot listen on {path}: {error.strerror or error}. Set VULNHUNT_SOCKET.") from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)
