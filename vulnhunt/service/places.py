"""Where state and socket are, and where output may go."""

import os
import socket
from pathlib import Path

import platformdirs

from vulnhunt.errors import InputError
from vulnhunt.source.urls import is_git_url
from vulnhunt.store.home import Home

SYSTEM_SOCKET = Path("/run/vulnhunt/vulnhunt.sock")


def home() -> Home:
    """The state folder. It may not exist yet."""
    named = os.environ.get("VULNHUNT_HOME") or os.environ.get("STATE_DIRECTORY", "").split(":")[0]
    return Home(Path(named).expanduser().absolute() if named else platformdirs.user_state_path("vulnhunt"))


def sockets() -> list[Path]:
    """Where a client looks for a daemon, in order. A daemon that is given no socket listens on the first."""
    if named := os.environ.get("VULNHUNT_SOCKET"):
        return [Path(named).expanduser().absolute()]
    # With no runtime folder, the state folder: under /tmp, another user could get there first.
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}")
    own = [runtime / "vulnhunt"] if os.access(runtime, os.W_OK) else []
    return [*(folder / SYSTEM_SOCKET.name for folder in (*own, home().root)), SYSTEM_SOCKET]


def answers(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            connection.connect(str(path))
        except OSError as error:
            return isinstance(error, BlockingIOError)  # it listens, and is busy
    return True


def daemon_socket() -> Path | None:
    return next(filter(answers, sockets()), None)


async def refuse_inside(target: str, folder: Path, what: str) -> None:
    """Output goes outside the target, so that an audit never changes it or reads its own results."""
    root, real = Path(os.path.realpath(target)), Path(os.path.realpath(folder))
    if not is_git_url(target) and real.is_relative_to(root):
        from vulnhunt.source.snapshot import is_git_ignored  # rarely needed, and slow to load for a client

        if real == root or not await is_git_ignored(root, real):
            raise InputError(
                f"{what} {folder} is inside the target. Choose a folder outside it, or one that git ignores."
            )
