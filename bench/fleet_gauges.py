"""What the fleet benchmark reads from outside the daemon: CPU and memory of its processes, and a status's latency."""

import os
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import anyio

from vulnhunt import Client

_PAUSE_S = 0.05


def family(pid: int) -> Iterator[int]:
    yield pid
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                yield from family(int(child))


def cpu_s(pid: int, *, children: bool = True) -> float:
    """User and system time. Children that have ended are counted in their parent's figures."""
    ticks = 0
    for each in family(pid) if children else [pid]:
        with suppress(OSError):
            fields = Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11 : 15 if children else 13]))
    return ticks / os.sysconf("SC_CLK_TCK")


def peak_mb(pid: int) -> float:
    """The most that one process has had resident, shared pages included."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return 0.0


class Prober:
    """Asks for a status in turn with the Python client and with bare HTTP, which has less time of its own to add."""

    def __init__(self, client: Client, choose_run: Callable[[], str]) -> None:
        self._client = client
        self._choose_run = choose_run
        self.client_s: list[float] = []
        self.bare_s: list[float] = []

    async def probe(self) -> None:
        """Until cancelled."""
        while True:
            await self._time(self._client.status, self.client_s)
            await self._time(self._ask_bare, self.bare_s)

    async def _time(self, ask: Callable[[str], Awaitable[object]], samples: list[float]) -> None:
        await anyio.sleep(_PAUSE_S)
        run_id, start = self._choose_run(), time.perf_counter()
        await ask(run_id)
        samples.append(took := time.perf_counter() - start)
        # A stall also delays the requests that were due during it, and would otherwise count only once.
        while (took := took - 2 * _PAUSE_S) > 0:
            self.client_s.append(took)
            self.bare_s.append(took)

    async def _ask_bare(self, run_id: str) -> None:
        connection = HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(60)
            connection.sock.connect(self._client.socket)
            connection.request("GET", f"/v1/audits/{run_id}")
            with connection.getresponse() as response:
                if run_id.encode() not in response.read() or response.status != 200:
                    raise RuntimeError(f"The status of {run_id} was answered with {response.status}.")
