"""What systemd hands to a service, and what it wants to hear: sd_listen_fds(3) and sd_notify(3).

The variables are taken out of the environment, so that no child process inherits them.
"""

import os
import socket
from contextlib import suppress

from vulnhunt.errors import InputError

_FIRST_DESCRIPTOR = 3


def activated_socket() -> socket.socket | None:
    pid, count = os.environ.pop("LISTEN_PID", ""), os.environ.pop("LISTEN_FDS", "")
    if pid != str(os.getpid()) or count in ("", "0"):
        return None
    with suppress(OSError):
        listener = socket.socket(fileno=_FIRST_DESCRIPTOR)
        listener.set_inheritable(False)
        listens = listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        # Only a Unix socket tells who its peer is.
        if count == "1" and listens and (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM):
            return listener
        listener.close()
    raise InputError("The socket unit must pass one listening Unix socket: one ListenStream= path, and Accept=no.")


class Notifier:
    """Says nothing when no service manager listens."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        microseconds, pid = os.environ.pop("WATCHDOG_USEC", ""), os.environ.pop("WATCHDOG_PID", str(os.getpid()))
        self.watchdog_s = int(microseconds) / 1e6 if microseconds.isdecimal() and pid == str(os.getpid()) else 0.0

    def say(self, *assignments: str, patience_s: float = 0) -> None:
        """A manager that is busy takes no more messages. Give `patience_s`, which blocks, to one that is said once."""
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(patience_s)
                sender.connect(self._address)
                sender.send("\n".join(assignments).encode())
