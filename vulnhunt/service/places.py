"""Where state and socket are, and where output may go."""

import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from vulnhunt.errors import InputError
from vulnhunt.source.access import credential_path
from vulnhunt.source.urls import is_git_url
from vulnhunt.store.home import Home
from vulnhunt.store.server import Server

if TYPE_CHECKING:
    from vulnhunt.service.config import Config

SYSTEM_SOCKET = Path("/run/vulnhunt/vulnhunt.sock")
_CREDENTIAL = "database-password"


def home(config: "Config | None" = None) -> Home:
    """The state folder, which may not exist yet. Opening the store takes the `config`, which says what database."""
    named = os.environ.get("VULNHUNT_HOME") or os.environ.get("STATE_DIRECTORY", "").split(":")[0]
    root = Path(named).expanduser().absolute() if named else platformdirs.user_state_path("vulnhunt")
    return Home(root, _server(config) if config else None)


def _server(config: "Config") -> Server | None:
    if not (url := (os.environ.get("VULNHUNT_DATABASE_URL") or config.database.url or "").strip()):
        return None
    name, credentials = config.database.password_file, os.environ.get("CREDENTIALS_DIRECTORY")
    if name is None:
        usual = Path(credentials, _CREDENTIAL) if credentials else None
        # The unit passes a lone newline where there is no such file.
        return Server(url, usual if usual and os.path.exists(usual) and os.path.getsize(usual) > 1 else None)
    return Server(url, credential_path(name, "In the configuration, database.password_file"))


def snapshots() -> Path:
    """For a command that only reads a run folder, and must work whatever is wrong with the configuration."""
    from vulnhunt.service import config

    try:
        return home(config.load()).snapshots
    except InputError:
        return home().snapshots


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
