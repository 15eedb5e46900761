"""The daemon's figures, in Prometheus's text format. Counters start again with the process."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sandbox.interface import Counts, ReadCounts
from vulnhunt.audit.fleet import ReadRestarts
from vulnhunt.audit.pools import Load, ReadLoad
from vulnhunt.service.protocol import Ceiling, Health
from vulnhunt.service.runtime import Runtime
from vulnhunt.store.hosts import HostState
from vulnhunt.store.index_interface import IndexReader
from vulnhunt.store.interface import StoreError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ANSWER_S = 30.0


async def exposition(runtime: Runtime, health: Health, answered: Mapping[int, int]) -> bytes:
    pools = {"hunters": runtime.actors.hunters, "verifiers": runtime.actors.verifiers}
    loads = {name: await pool.ask(ReadLoad(), timeout_s=_ANSWER_S) for name, pool in pools.items()}
    sandboxes = await runtime.actors.broker.ask(ReadCounts(), timeout_s=_ANSWER_S)
    restarts = await runtime.fleet.ask(ReadRestarts(), timeout_s=_ANSWER_S)
    of_index: list[Metric] = []
    if health.state != "no_database":
        with suppress(StoreError):  # the rest matters most when the database is away
            of_index = await runtime.stored.query(lambda rows: list(_index(rows.index, runtime.config.webhooks)))

    class Figures(Collector):
        def collect(self) -> Iterator[Metric]:
            yield from ProcessCollector(namespace="vulnhunt", registry=None).collect()
            yield from _audits(runtime, health, loads)
            yield from _money(runtime, health.ceiling)
            yield from _models(health)
            yield from _hosts(health) if runtime.stored.home.server else ()
            yield from _machinery(runtime, sandboxes, restarts, answered)
            yield from of_index

    return generate_latest(Figures())


def _family(name: str, text: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"vulnhunt_{name}", text, labels=[label] if label else [])
    for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        family.add_metric([key] if label else [], value)
    return family


def _audits(runtime: Runtime, health: Health, loads: Mapping[str, Load]) -> Iterator[Metric]:
    preparing = runtime.statuses.counts()["preparing"]
    states = {"running": health.running, "queued": health.queued, "held": health.held, "preparing": preparing}
    yield _family("info", "The version.", {health.version: 1}, "version")
    yield _family("admitting", "1 while new audits are taken.", health.state == "ok")
    yield _family("audits", "Audits in progress.", states, "state")
    endings = {"complete": 0, "internal_error": 0, **runtime.statuses.endings}
    yield _family("audits_ended_total", "Audits that ended, by `complete` or reason.", endings, "ending")
    yield _family("agents_running", "Agents at work.", {name: load.running for name, load in loads.items()}, "pool")
    waiting = {name: load.waiting for name, load in loads.items()}
    yield _family("agents_waiting", "Invocations that wait for a turn.", waiting, "pool")


def _money(runtime: Runtime, ceiling: Ceiling) -> Iterator[Metric]:
    totals = runtime.statuses.totals
    yield _family("invocations_total", "Tickets issued.", totals["agents"])
    yield _family("tokens_total", "Input and output tokens.", totals["tokens"])
    yield _family("cost_dollars_total", "Money spent, at configured prices.", totals["microusd"] / 1e6)
    today = {"spent": ceiling.spent_usd, "set_aside": ceiling.set_aside_usd}
    today |= {} if ceiling.limit_usd is None else {"limit": ceiling.limit_usd}
    yield _family("daily_dollars", "Today's money, in UTC.", today, "kind")


def _index(index: IndexReader, hooks: Iterable[str]) -> Iterator[Metric]:
    yield _family("runs_not_indexed", "Ended runs that the index still lacks.", len(index.unindexed()))
    yield _family("webhook_events_owed", "Events not delivered yet.", dict.fromkeys(hooks, 0) | index.owed(), "hook")


def _models(health: Health) -> Iterator[Metric]:
    in_flight, waiting, paused = Counter[str](), Counter[str](), Counter[str]()
    failed = Counter[tuple[str, str]]()
    for state in health.models:  # one model may be served from several addresses
        in_flight[state.model] += state.in_flight
        waiting[state.model] += state.waiting
        paused[state.model] += bool(state.paused)
        failed.update({(state.model, kind): count for kind, count in state.errors})
    yield _family("model_in_flight", "Requests sent.", in_flight, "model")
    yield _family("model_waiting", "Requests not sent yet.", waiting, "model")
    yield _family("model_paused", "1 with no credit.", paused, "model")
    errors = CounterMetricFamily("vulnhunt_model_errors", "Failed model requests.", labels=["model", "kind"])
    for labels, count in failed.items():
        errors.add_metric(labels, count)
    yield errors


def _hosts(health: Health) -> Iterator[Metric]:
    states, running = Counter(dict.fromkeys(get_args(HostState), 0)), Counter[str]()
    for host in health.hosts:
        states[host.state] += 1
        running[host.name] += host.running
    yield _family("database_up", "1 while this daemon renews its lease.", health.state != "no_database")
    yield _family("hosts", "Daemons on this database.", states, "state")
    yield _family("host_audits", "Audits that each daemon has taken.", running, "host")


def _machinery(runtime: Runtime, counts: Counts, conductors: int, answered: Mapping[int, int]) -> Iterator[Metric]:
    actors = runtime.supervisor.addresses
    restarts = {each.name: each.restarts for each in actors} | {"conductors": conductors}
    yield _family("mailbox_depth", "Letters waiting.", {each.name: each.depth for each in actors}, "actor")
    yield _family("restarts_total", "Restarts after a crash.", restarts, "actor")
    yield _family("sandboxes", "Containers now.", counts.live)
    yield _family("sandbox_commands", "Commands.", {"running": counts.running, "waiting": counts.waiting}, "state")
    yield _family("sandboxes_started_total", "Containers started.", counts.started)
    yield _family("sandboxes_failed_total", "Containers that did not start, or were lost.", counts.failed)
    yield _family("disk_free_bytes", "Room for the state folder.", runtime.free_bytes)
    by_status = {str(status): count for status, count in answered.items()}
    yield _family("requests_total", "Requests on the socket.", by_status, "status")
