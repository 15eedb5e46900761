"""Which survey and built-in rules these are. Only with the same digest is a cache current, or their silence a fix."""

import functools
import hashlib
import os
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# Any other package counts, also a new one: a digest that changes needlessly costs less than a false "fixed".
_NO_SAY_IN_WHAT_IS_FOUND = ("agents", "audit", "cli", "formats", "models", "reports", "service", "store")
_RECENT_NS = 2 * 10**9  # a file system's clock may not have moved on since


def _files(package: Path) -> Iterator[os.DirEntry[str]]:
    folders = [each.path for each in os.scandir(package) if each.is_dir() and each.name not in _NO_SAY_IN_WHAT_IS_FOUND]
    while folders:
        for entry in list(os.scandir(folders.pop())):
            if entry.name.endswith((".py", ".toml")):
                yield entry
            elif entry.is_dir() and entry.name != "__pycache__":
                folders.append(entry.path)


def digest_of(package: Path) -> str:
    """Of the rule files, the code that surveys a target and applies them, and the parser.

    Each audit asks several times, so the files are read again only if one may have changed.
    """
    stats = {entry.path: entry.stat() for entry in _files(package)}
    stamps = frozenset((path, each.st_ino, each.st_size, each.st_ctime_ns) for path, each in stats.items())
    is_recent = any(time.time_ns() - _RECENT_NS < each.st_ctime_ns for each in stats.values())
    return (_digest.__wrapped__ if is_recent else _digest)(package, metadata.version("ast-grep-py"), stamps)


@functools.lru_cache(maxsize=1)
def _digest(package: Path, parser: str, stamps: frozenset[tuple[str, int, int, int]]) -> str:
    digest = hashlib.sha256(parser.encode())
    for path in sorted(Path(name) for name, *_ in stamps):
        digest.update(bytes(path.relative_to(package)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


AT_START = digest_of(_PACKAGE)


def in_force() -> str | None:
    """None if the files changed under this process: workers load them afresh, so old and new may have been mixed."""
    try:
        return AT_START if digest_of(_PACKAGE) == AT_START else None
    except (OSError, metadata.PackageNotFoundError):
        return None
