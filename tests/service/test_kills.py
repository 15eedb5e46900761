"""SIGKILL at random moments, from the first order to the last report."""

import random
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest

from bench.model_server import Answer, Call, ModelServer
from bench.scripted_model import Auditor, View
from tests.support.daemons import DEFECT, SOURCE, Installation, model_table, target, until
from tests.support.sandboxing import containers
from vulnhunt import Client, Order
from vulnhunt.store.home import Home
from vulnhunt.store.readers import open_readers
from vulnhunt.store.rows import Selection

AUDITS, KILLS = 20, 10
CAP_USD = 1
TIGHT_BUDGET = 10  # one more than an audit needs, so that lost agents run it out


class Script:
    """Each audit names its own model, so that what the server was asked for can be held against each run's books."""

    def __init__(self):
        self.auditor = Auditor(turns=2, delay_s=0.15, defects=[DEFECT])
        self.begun = Counter()
        self.commands = 0

    def __call__(self, request):
        view = View(request)
        if view.role != "preflight" and view.turn == 1:
            self.begun[request.model] += 1
            if "run" in request.tools:
                return Answer(calls=[Call("run", {"command": "sleep 0.3; echo ran-$((6 * 7))"})])
        self.commands += any("ran-42" in result.text for result in view.results)
        return self.auditor(request)


def settled(daemon):
    with open_readers(Home(daemon.home)) as (store, _):
        runs = store.find(Selection())
        tickets = {(run.run_id, each.id): each for run in runs for each in store.load(run.run_id).rows.tickets}
    return runs, {key: ticket for key, ticket in tickets.items() if ticket.state != "open"}


async def order_all(daemon, orders):
    async with Client(daemon.socket) as client:
        await client.health()
        accepted = [status for order in orders for status in await client.submit(order)]
        return {each.run_id: [news.seq async for news in client.follow(each.run_id)] for each in accepted}


@pytest.mark.docker
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.optional) for seed in range(1, 10))])
def test_twenty_audits_lose_and_double_nothing_through_ten_kills(tmp_path, seed):
    chance, script, kept = random.Random(seed), Script(), {}
    orders = [
        Order(
            target=target(tmp_path / f"app-{number}", f"{SOURCE}# {number}\n"),
            model=f"m{number % 2}-{number}",
            budget=TIGHT_BUDGET if number % 4 == 3 else 80,
            max_cost=CAP_USD,
            no_sandbox=number % 4 != 0,
        )
        for number in range(AUDITS)
    ]
    with ModelServer(script, record=False) as server, ThreadPoolExecutor() as threads:
        config = "".join(model_table(server, order.model) for order in orders) + "[fleet]\ndaily_cost = 6"
        with Installation(tmp_path, config).serving() as daemon:
            client = threads.submit(anyio.run, order_all, daemon, orders)
            until(lambda: daemon.get("/v1/audits"))
            for kill in range(KILLS):
                # Spread over the work by the server's count, which no machine is too fast or too slow for.
                requests = kill * 34 + (chance.randrange(30) if kill else 0)
                until(lambda: server.served >= requests)  # noqa: B023
                if kill == 3:
                    until(lambda: containers(daemon.home / "sandbox"))
                time.sleep(chance.uniform(0, 0.1))
                daemon.stop(signal.SIGKILL)
                runs, now = settled(daemon)
                assert any(run.run_status == "in_progress" for run in runs)
                assert now.items() >= kept.items()
                kept = now
                daemon.start()
            followed = client.result(600)
            statuses = [daemon.wait(run_id) for run_id in followed]
            assert daemon.stop() == 0

    runs, tickets = settled(daemon)
    assert tickets.items() >= kept.items() and any(each.state == "lost" for each in tickets.values())
    assert len(runs) == len(followed) == len(list((daemon.home / "runs").glob("*/*"))) == AUDITS
    assert {each.name for each in (daemon.home / "snapshots").iterdir()} <= followed.keys()
    assert all(numbers == list(range(1, len(numbers) + 1)) for numbers in followed.values())
    assert script.commands and not containers(daemon.home / "sandbox")
    for order, status in zip(orders, statuses, strict=True):
        own = [ticket for (run_id, _), ticket in tickets.items() if run_id == status["run_id"]]
        assert script.begun[order.model] <= len(own) == status["agents_spent"] <= order.budget
        assert 0 < status["cost_usd"] <= CAP_USD
        done = [each for each in own if each.state == "done"]
        work = [(each.role, each.wave, each.subject) for each in done]
        work += [handle for each in done if each.role == "hunter" for handle in each.subject]
        assert len(set(work)) == len(work)
        if status["run_status"] == "complete":
            assert (status["leads"], status["units_open"]) == (1, 0)
            assert Path(status["output_dir"], "findings.json").read_text().count('"fingerprint"') == 1
        else:
            # Reconnaissance that was lost, and whose repeat the budget refused, counts as a failure of agents.
            assert order.budget == TIGHT_BUDGET and any(each.state == "lost" for each in own)
            assert re.search("budget|agent_failures", status["incomplete_reason"])
