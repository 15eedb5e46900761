"""What a daemon is called among those that share a database, and what is shown of it."""

import os
import re
import socket

from vulnhunt.errors import InputError
from vulnhunt.service.protocol import HostHealth
from vulnhunt.store.home import Home
from vulnhunt.store.hosts import Host

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,199}"


def host_name(home: Home) -> str:
    """Daemons on one machine have different state folders, so by default they have different names."""
    if home.server is not None and (given := os.environ.get("VULNHUNT_HOST_NAME")):
        if not re.fullmatch(_NAME, given):
            raise InputError("VULNHUNT_HOST_NAME takes up to 200 letters, digits and `_.:-`, and begins with no sign.")
        return given
    name = socket.gethostname() if home.root.name == "vulnhunt" else f"{socket.gethostname()}:{home.root.name}"
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", name).lstrip("_.:-")[:200] or "host"


def health_of(host: Host) -> HostHealth:
    return HostHealth(
        name=host.name,
        version=host.version,
        state=host.state,
        detail=host.detail or next(iter(host.lacks.values()), ""),
        running=host.running,
        silent_s=host.silent_s,
    )
