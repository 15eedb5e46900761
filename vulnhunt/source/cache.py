"""What is computed from a snapshot, kept beside it."""

import hashlib
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import anyio
import msgspec
from anyio.lowlevel import RunVar

from vulnhunt.source import version

Kept = TypeVar("Kept")
_HASH_BYTES = 32
_computing: RunVar[WeakValueDictionary[Path, anyio.Lock]] = RunVar("caches being computed")


class Cache(Generic[Kept]):
    """A snapshot may outlive an upgrade, so the file is named after the code, rules and parser that made it.

    One that is damaged, or that a full disk has no room for, costs only the time to compute it again.
    """

    def __init__(self, name: str, kind: type[Kept]) -> None:
        self._name, self._kind = f"{name}-{version.AT_START}.cache", kind

    async def get(self, snapshot: Path, compute: Callable[[], Awaitable[Kept]]) -> Kept:
        """Callers that ask at once share one computation. If the one that computes is cancelled, the next starts it."""
        if (locks := _computing.get(None)) is None:
            _computing.set(locks := WeakValueDictionary())
        path = snapshot / self._name
        async with locks.setdefault(path, anyio.Lock()):
            with suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
                return await anyio.to_thread.run_sync(self._read, path)
            await self.put(snapshot, value := await compute())
            return value

    async def put(self, snapshot: Path, value: Kept) -> None:
        await anyio.to_thread.run_sync(self._write, snapshot / self._name, value)

    async def discard(self, snapshot: Path) -> None:
        with suppress(OSError):
            await anyio.Path(snapshot, self._name).unlink()

    def _read(self, path: Path) -> Kept:
        data = memoryview(path.read_bytes())
        if data[:_HASH_BYTES] != hashlib.sha256(data[_HASH_BYTES:]).digest():  # zeros in its midst may still decode
            raise msgspec.DecodeError
        return msgspec.msgpack.decode(data[_HASH_BYTES:], type=self._kind)

    def _write(self, path: Path, value: Kept) -> None:
        if version.in_force():  # else workers may have run other code than the name would say
            with suppress(OSError), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                data = msgspec.msgpack.encode(value)
                Path(scratch, path.name).write_bytes(hashlib.sha256(data).digest() + data)
                Path(scratch, path.name).replace(path)
