"""The daemon's figures, in Prometheus's text format. Counters start again with the process."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sandbox.interface import Counts, ReadCounts
from vulnhunt.audit.fleet import ReadRestarts
from vulnhunt.audit.pools import Load, ReadLoad
from vulnhunt.service.protocol import Health
from vulnhunt.service.runtime import Runtime

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ANSWER_S = 30.0


async def exposition(runtime: Runtime, health: Health, answered: Mapping[int, int]) -> bytes:
    pools = {"hunters": runtime.actors.hunters, "verifiers": runtime.actors.verifiers}
    loads = {name: await pool.ask(ReadLoad(), timeout_s=_ANSWER_S) for name, pool in pools.items()}
    sandboxes = await runtime.actors.broker.ask(ReadCounts(), timeout_s=_ANSWER_S)
    restarts = await runtime.fleet.ask(ReadRestarts(), timeout_s=_ANSWER_S)
    registry = CollectorRegistry()
    ProcessCollector(namespace="vulnhunt", registry=registry)
    registry.register(_Fleet(runtime, health, answered, loads, sandboxes, restarts))
    return generate_latest(registry)


def _family(name: str, text: str, values: float | Mapping[str, float], label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"vulnhunt_{name}", text, labels=[label] if label else [])
    for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
        family.add_metric([key] if label else [], value)
    return family


@dataclass(eq=False)
class _Fleet(Collector):
    runtime: Runtime
    health: Health
    answered: Mapping[int, int]
    loads: Mapping[str, Load]
    sandboxes: Counts
    conductor_restarts: int

    def collect(self) -> Iterator[Metric]:
        yield from self._audits()
        yield from self._money()
        yield from self._models()
        yield from self._machinery()

    def _audits(self) -> Iterator[Metric]:
        health, statuses = self.health, self.runtime.statuses
        states = {"running": health.running, "queued": health.queued, "held": health.held}
        yield _family("info", "The version.", {health.version: 1}, "version")
        yield _family("admitting", "1 while new audits are taken.", health.state == "ok")
        yield _family("audits", "Audits in progress.", states | {"preparing": statuses.counts()["preparing"]}, "state")
        endings = {"complete": 0, "internal_error": 0, **statuses.endings}
        yield _family("audits_ended_total", "Audits that ended, by `complete` or reason.", endings, "ending")
        yield _family("agents_running", "Agents at work.", {k: v.running for k, v in self.loads.items()}, "pool")
        waiting = {name: load.waiting for name, load in self.loads.items()}
        yield _family("agents_waiting", "Invocations that wait for a turn.", waiting, "pool")

    def _money(self) -> Iterator[Metric]:
        totals, ceiling = self.runtime.statuses.totals, self.health.ceiling
        yield _family("invocations_total", "Tickets issued.", totals["agents"])
        yield _family("tokens_total", "Input and output tokens.", totals["tokens"])
        yield _family("cost_dollars_total", "Money spent, at configured prices.", totals["microusd"] / 1e6)
        today = {"spent": ceiling.spent_usd, "set_aside": ceiling.set_aside_usd}
        today |= {} if ceiling.limit_usd is None else {"limit": ceiling.limit_usd}
        yield _family("daily_dollars", "Today's money, in UTC.", today, "kind")

    def _models(self) -> Iterator[Metric]:
        errors = CounterMetricFamily("vulnhunt_model_errors", "Failed model requests.", labels=["model", "kind"])
        gauges = {"in_flight": "Requests sent.", "waiting": "Requests not sent yet.", "paused": "1 with no credit."}
        # One model may be served from several addresses.
        names = {
            state.model: [each for each in self.health.models if each.model == state.model]
            for state in self.health.models
        }
        for field, text in gauges.items():
            values = {name: sum(_number(getattr(each, field)) for each in states) for name, states in names.items()}
            yield _family(f"model_{field}", text, values, "model")
        for name, states in names.items():
            for kind, count in sum((Counter(dict(each.errors)) for each in states), Counter[str]()).items():
                errors.add_metric([name, kind], count)
        yield errors

    def _machinery(self) -> Iterator[Metric]:
        runtime = self.runtime
        actors, counts = runtime.supervisor.addresses, self.sandboxes
        restarts = {each.name: each.restarts for each in actors} | {"conductors": self.conductor_restarts}
        yield _family("mailbox_depth", "Letters waiting.", {each.name: each.depth for each in actors}, "actor")
        yield _family("restarts_total", "Restarts after a crash.", restarts, "actor")
        yield _family("sandboxes", "Containers now.", counts.live)
        yield _family("sandbox_commands", "Commands.", {"running": counts.running, "waiting": counts.waiting}, "state")
        yield _family("sandboxes_started_total", "Containers started.", counts.started)
        yield _family("sandboxes_failed_total", "Containers that did not start, or were lost.", counts.failed)
        yield _family("disk_free_bytes", "Room for the state folder.", runtime.free_bytes)
        answered = {str(status): count for status, count in self.answered.items()}
        yield _family("requests_total", "Requests on the socket.", answered, "status")


def _number(value: int | str) -> int:
    return bool(value) if isinstance(value, str) else value
