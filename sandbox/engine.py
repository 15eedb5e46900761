"""What the broker needs of a container engine. Threads and blocking I/O stay behind these protocols.

Every method fails with `SandboxError` and nothing else.
"""

from typing import Protocol

from msgspec import Struct

from sandbox.interface import Control, Execution, File, Limits, Promoted, SandboxError, Toolchain

TARGET, SCRATCH = "/target", "/scratch"
TMP_BYTES, TMP_FILES = 64 << 20, 10_000
# Output past `Limits.output_bytes` is searched but not kept. Past this many times that, the command is ended.
FLOOD_FACTOR = 64
# A host that pipes crashes to a program ignores a limit of 0 on their size. Only exactly 1 keeps it from starting.
CORE_BYTES = 1


def ulimits(limits: Limits) -> dict[str, int]:
    return {"fsize": limits.file_bytes, "nofile": limits.open_files, "core": CORE_BYTES, "msgqueue": 0}


class Lost(SandboxError):
    """The container is gone or cannot be trusted any more, and its scratch with it."""


class Unkillable(Lost):
    """A command's processes did not get the signal that ends them, so their container was stopped."""


class Host(Struct, frozen=True, kw_only=True):
    epoch: int  # changes whenever the engine may have restarted
    cpus: int
    memory_bytes: int


class Environment(Struct, frozen=True, kw_only=True):
    """How to make a container that holds a toolchain."""

    toolchain: Toolchain
    image: str
    mounts: tuple[tuple[str, str], ...] = ()  # (host path, where it is mounted read-only)
    hidden: tuple[str, ...] = ()  # folders that appear empty and read-only
    env: tuple[tuple[str, str], ...] = ()


class Spec(Struct, frozen=True, kw_only=True):
    environment: Environment
    limits: Limits
    target: str
    artifacts: str | None = None
    replaced: tuple[File, ...] = ()  # files of the target that have this content instead
    # Files that are mounted as if replaced but keep their content, so that the mount table gives no trial away.
    decoys: tuple[str, ...] = ()


class Command(Struct, frozen=True, kw_only=True):
    argv: tuple[str, ...]
    env: tuple[tuple[str, str], ...]  # all of it
    timeout_s: float
    folder: str = TARGET
    stdin: str = "/dev/null"


class Container(Protocol):
    async def write(self, files: tuple[File, ...]) -> None:
        """Put files in scratch."""

    async def run(self, command: Command) -> Execution:
        """Run one command and return its uncapped output. However this ends, none of its processes is left."""

    async def promote(self, paths: tuple[str, ...]) -> tuple[tuple[Promoted, ...], tuple[tuple[str, str], ...]]:
        """Copy files from scratch to the artifacts: those copied, and (path, reason) for the rest."""

    def counter(self, name: str) -> int | None:
        """Of its control group: `processes` now, or how often it was `throttled`. None if that cannot be read."""

    async def remove(self) -> None:
        """Never fails and cannot be cancelled. What an absent engine keeps is removed at the next `connect`."""


class Engine(Protocol):
    async def connect(self) -> Host:
        """Free while connected. A new connection first removes what we, or dead owners, left behind."""

    async def environment(self, name: str | None, target: str | None = None) -> Environment:
        """The named toolchain, else the one built for `target`, else the default."""

    async def prove(self, environment: Environment) -> tuple[Control, ...]:
        """Try every control in a throwaway container."""

    async def start(self, spec: Spec) -> Container:
        """If this fails or is cancelled, no container is left."""

    async def close(self) -> None:
        """Remove all our containers and disconnect. Never fails; `connect` may follow."""
