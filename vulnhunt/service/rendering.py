"""Rendering in the daemon. On a thread it would compete for the interpreter lock with every status request."""

from contextlib import suppress
from functools import partial

import anyio.from_thread

from vulnhunt.formats.run import Run
from vulnhunt.reports.folder import render
from vulnhunt.source.worker import isolated

_RENDER_S = 600.0


def render_in_worker(run: Run) -> dict[str, bytes]:
    """For a worker thread of anyio. If the worker fails it is done here, so a run never loses its report to that."""
    if run.metadata.run_status != "in_progress":
        with suppress(Exception):
            return anyio.from_thread.run(partial(isolated, render, run, timeout_s=_RENDER_S))
    return render(run)
