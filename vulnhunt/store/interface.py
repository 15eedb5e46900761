"""How the store fails."""

from actors import Refused


class Unwritable(Refused):
    """The state folder cannot be written. Nothing was changed."""


class Full(Unwritable):
    """The fault is the disk's or the database's and no one run's, so the same write may work later."""


class KeyReused(Refused):
    """The idempotency key belongs to another order."""


class UnknownRun(Refused):
    pass
