"""How long the keeper and the bank are waited for."""

from itertools import count
from typing import TypeVar

import anyio

from actors import ActorError, Address
from actors.mailbox import Asks
from vulnhunt.store.interface import Passing, StoreError

M = TypeVar("M")
R = TypeVar("R")

ANSWER_S = 600.0  # they answer in milliseconds, but a report may wait its turn behind hundreds of others
_PAUSE_MAX_S = 10.0


def pause_s(failures: int) -> float:
    return min(0.02 * 3.0 ** min(failures, 10), _PAUSE_MAX_S)


async def insist(address: Address[M], request: Asks[M, R], *, repeats: int = 0, timeout_s: float = ANSWER_S) -> R:
    """Ask, and ask again for as long as the store refuses in passing: nobody may notice a full disk for days.

    Give `repeats` only for a request that does no harm twice, since after other faults it may have been carried out.
    """
    failures = count(1)
    while True:
        try:
            return await address.ask(request, timeout_s=timeout_s)
        except Passing:
            pass
        except (ActorError, StoreError):
            if (repeats := repeats - 1) < 0:
                raise
        await anyio.sleep(pause_s(next(failures)))
