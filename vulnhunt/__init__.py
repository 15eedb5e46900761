"""Security audits of source repositories that cannot overstate themselves.

The names here are the public Python interface: a client of the daemon. Every other module may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from sandbox.interface import SandboxError
    from vulnhunt.audit.messages import News, Status
    from vulnhunt.errors import InputError
    from vulnhunt.method.run import Triage
    from vulnhunt.service.client import Client
    from vulnhunt.service.desk import fetch
    from vulnhunt.service.orders import Order
    from vulnhunt.service.protocol import (
        Busy,
        Conflict,
        Decision,
        DiskFull,
        Forbidden,
        Health,
        NotFound,
        ServiceError,
        Unreachable,
    )

__all__ = [
    "Busy",
    "Client",
    "Conflict",
    "Decision",
    "DiskFull",
    "Forbidden",
    "Health",
    "InputError",
    "News",
    "NotFound",
    "Order",
    "SandboxError",
    "ServiceError",
    "Status",
    "Triage",
    "Unreachable",
    "fetch",
]


def __getattr__(name: str) -> object:
    """Loaded at first use, since every command and worker process imports this package."""
    for module in ("protocol", "desk", "client") if name in __all__ else ():
        if found := getattr(import_module(f"vulnhunt.service.{module}"), name, None):
            return found
    raise AttributeError(f"module 'vulnhunt' has no attribute {name!r}")
