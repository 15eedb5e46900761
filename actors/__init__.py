"""A small typed actor runtime on anyio.

An actor is an async function that reads an `Inbox`. Others reach it through an `Address`, which outlives its crashes.
A `Supervisor` restarts it by a `Policy`; a `Pool` is an actor that runs jobs side by side.
"""

from actors.mailbox import ActorError, Address, Crashed, Inbox, Letter, Message, Refused, Request, Stopped, TimedOut
from actors.pool import Pool
from actors.supervisor import Behaviour, GaveUp, Policy, Supervisor, supervise

__all__ = [
    "ActorError",
    "Address",
    "Behaviour",
    "Crashed",
    "GaveUp",
    "Inbox",
    "Letter",
    "Message",
    "Policy",
    "Pool",
    "Refused",
    "Request",
    "Stopped",
    "Supervisor",
    "TimedOut",
    "supervise",
]
