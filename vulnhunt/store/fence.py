"""The fence: nothing is written for a run under an epoch that is no longer the run's."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from vulnhunt.store.interface import Fenced
from vulnhunt.store.sql import Database

_epoch = ContextVar[int | None]("epoch", default=None)


def check(db: Database, epochs: Mapping[str, int]) -> None:
    """Within a transaction, it also keeps the runs from changing hands until that ends."""
    if epochs:
        query = f"SELECT run_id, epoch FROM runs WHERE run_id IN ({', '.join('?' * len(epochs))})"
        stored = dict(db.rows(f"{query} ORDER BY number FOR UPDATE" if db.shared else query, *epochs))
        for run_id, epoch in epochs.items():
            if stored.get(run_id) != epoch:
                raise Fenced(f"Run {run_id} is no longer this host's.")


@contextmanager
def under(epoch: int | None) -> Iterator[None]:
    """The files that are written in this block pass `check_files` only under that epoch."""
    token = _epoch.set(epoch)
    try:
        yield
    finally:
        _epoch.reset(token)


def check_files(db: Database, run_id: str) -> None:
    if (epoch := _epoch.get()) is not None:
        check(db, {run_id: epoch})
