"""A verification that errored is unfinished: a restart does it again, and so does the next run."""

import signal
from pathlib import Path

import pytest

from bench.model_server import Error, ModelServer
from bench.scripted_model import View
from tests.support.daemons import Gate, Installation, model_table, target, until
from tests.support.repositories import SUSPECTS, Repository, compared
from vulnhunt.reports.reading import read_run

ERROR = Error(400, "The request could not be handled.")


@pytest.mark.slow
def test_a_restart_verifies_again_what_had_errored(tmp_path):
    gate, errored = Gate("verifier"), []

    async def script(request):
        if View(request).role == "verifier" and not errored:
            errored.append(request)
            return ERROR
        return await gate(request)

    with ModelServer(script) as server, Installation(tmp_path, model_table(server)).serving() as daemon:
        run_id = daemon.submit(target(tmp_path / "app"), model="m")
        until(lambda: gate.waiting)
        daemon.stop(signal.SIGKILL)
        gate.shut.clear()
        daemon.start()
        status = daemon.wait(run_id)
        states = [ticket.state for ticket in daemon.tickets(run_id) if ticket.role == "verifier"]
    assert (status["run_status"], states) == ("complete", ["failed", "lost", "done"])
    assert [detail.verifiers for detail in read_run(Path(status["output_dir"])).details] == [("verifier-3",)]


@pytest.mark.slow
def test_a_candidate_that_got_no_verdict_is_work_for_the_next_run(tmp_path):
    def failing(request):
        return ERROR if View(request).role == "verifier" else SUSPECTS(request)

    repo = Repository(tmp_path)
    assert repo.audit(model=failing).metadata.incomplete_reason == "agent_failures"
    second = repo.audit(model=SUSPECTS)
    assert (second.verdicts, second.unit("store.py").prior_status) == (["needs_validation"], "prior_deferred")
    third = repo.audit(model=failing)
    assert (third.code, third.verdicts) == (4, [])
    assert third.fates == compared(second, third) == ["not_looked_at_again"]
