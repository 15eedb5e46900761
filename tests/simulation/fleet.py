"""Whole fleets of audits, through the real actors and a real database, on trio's virtual clock.

One seed decides the audits, the faults and the order in which tasks run.

    python -m tests.simulation.fleet 4711          # one seed
    python -m tests.simulation.fleet 0 10000       # a range of seeds
"""

import contextlib
import functools
import logging
import random
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import anyio
import trio
import trio.testing
from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from actors import ActorError, Inbox, Refused, Supervisor
from sandbox.broker import Broker
from tests.simulation import rules, workers
from tests.simulation.agents import SimulatedAgents
from tests.simulation.outside import OUTPUT_TOKENS, Disk, Engine, ModelServer, Power, now, plan_tracing
from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.analyst.agent import Analyst
from vulnhunt.analyst.analysis import EXAMINING
from vulnhunt.audit.fleet import Begin, Cancel
from vulnhunt.audit.keeper.actor import Keeper
from vulnhunt.audit.postings import Accept
from vulnhunt.audit.quotas import Quotas
from vulnhunt.audit.wiring import spawn
from vulnhunt.formats.run import Metadata
from vulnhunt.method import transitions
from vulnhunt.method.state.rows import Spec
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import Model, Price
from vulnhunt.source import reader
from vulnhunt.store.home import Home
from vulnhunt.store.interface import Full, StoreError
from vulnhunt.store.rows import Admission, Selection
from vulnhunt.store.sqlite_file import in_memory
from vulnhunt.store.tables import Writer

HOME = Home(Path("/nowhere"))
DEADLINE_S = 50_000
library = functools.cache(load_library)


@dataclass
class Story:
    """One audit, and what will happen to it."""

    run_id: str
    spec: Spec
    source: MemorySource | None
    on_disk: str = ""  # with no source: which of `workers.TARGETS` the built-in analyst audits
    planted: bool = False  # it has a defect, so it must pass no gate
    submit_at: float = 0
    cancel_at: float | None = None
    poisoned: bool = False  # its conductor crashes every time
    unwritable: str = ""  # "rows" or "files": some writes of this run alone fail
    damaged: bool = False  # a file of its snapshot was

    @property
    def manifest(self):
        return self.source.manifest if self.source else workers.original(self.on_disk)[1]

    @property
    def model(self):
        if self.on_disk:
            return None
        return Model(
            protocol="compatible",
            model=self.run_id,
            url="http://127.0.0.1:9/v1",
            price=Price(input=1, output=1, cache_write=1),
            output_tokens=OUTPUT_TOKENS,
        )

    @property
    def admission(self):
        spec, model = self.spec, self.model
        metadata = Metadata(
            vulnhunt_version="0",
            run_id=self.run_id,
            repo=spec.repo,
            target=spec.target,
            source_ref=self.manifest.source_ref,
            profile=spec.profile,
            budget=spec.budget,
            started_at="2026-01-01T00:00:00Z",
        )
        return Admission(
            metadata=metadata,
            spec=spec,
            user="1000",
            repo_folder=self.run_id,
            model=Raw(encode(model)),
            verifier_model=Raw(encode(model)),
            idempotency_key=self.run_id,
        )


def story(run_id, kinds, views=1, **spec):
    """A target with one planted line for each of `kinds`: real, false or doubtful."""
    texts = {
        f"app{view}.py": f"def view{view}(request):\n"
        + "".join(f"    defect_{kind}_{index}(request)\n" for index, kind in list(enumerate(kinds))[view::views])
        + "    return None\n"
        for view in range(views)
    }
    models = {"model": "compatible:simulated", "verifier_model": "compatible:simulated"}
    spec = Spec(target=run_id, repo=run_id, **models, **spec)
    return Story(run_id, spec, MemorySource(texts, run_id), planted=bool({*kinds} - {"false"}))


def analysts_story(run_id, kind, profile="quick"):
    return Story(run_id, Spec(target=run_id, repo=run_id, profile=profile), None, kind, planted=kind != "harmless")


def random_story(run_id, dice):
    each = story(
        run_id,
        dice.choices(["real", "false", "doubtful"], k=dice.choice([0, 1, 1, 2, 3, 6])),
        views=dice.choice([1, 1, 2]),
        profile=dice.choice(["quick", "quick", "standard", "standard", "standard", "deep"]),
        budget=dice.choice([None, 40, dice.randrange(12), dice.randrange(7, 25), dice.randrange(7, 25)]),
        max_cost_microusd=dice.choice([None, None, dice.randrange(2000, 12_000)]),
        waves_max=dice.choice([1, 2, 5]),
    )
    if dice.random() < 0.2:
        each = analysts_story(run_id, dice.choice(list(workers.TARGETS)), dice.choice(["quick", "standard"]))
        each.damaged = dice.random() < 0.2  # from the start
    each.unwritable = dice.choice(["rows", "files"]) if dice.random() < 0.08 else ""
    each.submit_at = dice.uniform(0, 10)
    each.cancel_at = each.submit_at + dice.uniform(0, 30) if dice.random() < 0.12 else None
    each.poisoned = dice.random() < 0.03
    return each


class Simulation:
    MODULE = "fleet"

    def __init__(self, seed, stories=None, calm=False):
        self.seed = seed
        self._dice = dice = random.Random(seed)

        def rate(*choices):
            return 0 if calm else dice.choice([0, *choices])

        self.stories = stories or [random_story(f"run-{index}", dice) for index in range(dice.choice([1, 1, 2, 2, 3]))]
        self.server = ModelServer(dice, rate(0.02, 0.15))
        self.engine = Engine(dice, rate(0.02, 0.1), present=calm or dice.random() < 0.85)
        self.agents = SimulatedAgents(dice, rate(0.1, 0.3), 6 if calm else dice.choice([4, 10, 40, 40]))
        self.workers = workers.Workers(dice, rate(0.05, 0.3))
        self.disk = Disk({each.run_id: each.manifest for each in self.stories}, self._write_of)
        self.failed_writes = Counter()
        self.observer = rules.Observer()
        self.spent_when_cancelled = {}
        self.crashed = Counter()
        self._crash_rate, self._disk_rate = rate(0.003, 0.02), rate(0, 0.01)
        self._faults_left = 8  # fewer than a supervisor tolerates, so no run has an excuse for `internal_error`
        self._kills = sorted(dice.uniform(0, 40) for _ in range(rate(0, 1, 3)))
        self._store = Writer(in_memory())
        self._store.commit = functools.partial(self._commit, self._store.commit)
        # While the analyst works, which takes it a few seconds.
        soon = [each.submit_at + dice.uniform(0, 4) for each in self.stories if each.on_disk and not calm]
        self._kills = sorted(self._kills + soon)
        self.daily_microusd = None
        if not stories and dice.random() < 0.2:
            self.daily_microusd = dice.randrange(5000, 12_000)
            for each in filter(lambda each: each.model, self.stories):
                each.spec = replace(each.spec, max_cost_microusd=dice.randrange(2500, self.daily_microusd))

    def _strikes(self, rate):
        struck = self._faults_left and self._dice.random() < rate
        self._faults_left -= bool(struck)
        return struck

    def _disk_fault(self):
        if self._strikes(self._disk_rate):
            raise self._dice.choice(
                [Full("the disk is full"), StoreError("the disk is read-only"), OSError("an I/O error")]
            )

    def _write_of(self, run_id, part):
        (own,) = (each for each in self.stories if each.run_id == run_id)
        if own.unwritable == part and self.failed_writes[run_id] < 30 and self._dice.random() < 0.2:
            self.failed_writes[run_id] += 1
            raise StoreError("this run's write is refused") if part == "rows" else OSError("the name is too long")

    def _commit(self, commit, updates, day):
        for each in updates:
            self._write_of(each.status.run_id, "rows")
        commit(updates, day)

    def run(self):
        """The runs as their users would find them, once every rule has been checked."""
        take, step = Inbox._take, transitions.step

        def take_or_crash(inbox, letter):
            take(inbox, letter)
            if self._strikes(self._crash_rate):
                self.crashed[inbox._address.name] += 1
                raise SystemError("an injected crash")
            return letter

        def observed_step(audit, event):
            change = step(audit, event)
            self.observer.saw(audit, event, change)
            return change

        # Trio shuffles its ready tasks with a generator of its own; these are the hooks that it offers to Hypothesis.
        trio._core._run._r.seed(self.seed)
        random.seed(self.seed)
        logging.disable()
        try:
            with (
                mock.patch.object(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
                mock.patch.object(Inbox, "_take", take_or_crash),
                mock.patch.object(transitions, "step", observed_step),
                self.workers.in_place(),
                tempfile.TemporaryDirectory() as self._snapshots,
            ):
                for each in self.stories:
                    if each.on_disk:
                        workers.copy_snapshot(each.on_disk, Path(self._snapshots, each.run_id))
                    if each.damaged:
                        workers.damage(Path(self._snapshots, each.run_id), self._dice)
                trio.run(self._lives, clock=trio.testing.MockClock(autojump_threshold=0))
            for each in self.stories:
                (status,) = self._store.find(Selection(run_id=each.run_id))
                rules.check(each, status, self.disk.published[each.run_id], self)
        except Exception as error:
            raise AssertionError(
                f"seed {self.seed} failed: python -m tests.simulation.{self.MODULE} {self.seed}"
            ) from error
        finally:
            logging.disable(logging.NOTSET)
        return [self.disk.published[each.run_id] for each in self.stories]

    def requests_for(self, run_id):
        return self.server.requests[run_id]

    def faults(self):
        return Counter(
            crashes=self.crashed.total(),
            killed_workers=self.workers.killed,
            damaged_snapshots=sum(each.damaged for each in self.stories),
            failed_writes=self.failed_writes.total(),
            targets_with_a_defect=sum(each.planted for each in self.stories),
        )

    async def _lives(self):
        for killed_at in (*self._kills, None):
            power = Power(self._dice, self._disk_fault)
            async with Supervisor() as supervisor:
                actors, fleet = self._spawn(supervisor, power, self.engine, self.agents)
                with anyio.CancelScope(deadline=killed_at or DEADLINE_S) as life:
                    async with anyio.create_task_group() as clients:
                        for each in self.stories:
                            clients.start_soon(self._client, actors.bank, fleet, each)
                if life.cancelled_caught:
                    assert killed_at, "a run never ended"
                    power.cut = True
                    self._damage()
                else:
                    await anyio.sleep(60)
                    assert not self.engine.containers, "a container outlived its run"
                    return

    def _damage(self):
        for each in self.stories:
            if each.on_disk and self._dice.random() < 0.5:
                workers.damage(Path(self._snapshots, each.run_id), self._dice)
                each.damaged = True

    def _spawn(self, supervisor, power, engine, agents, lease=None):
        # A new process remembers nothing.
        agents.analyst, reader.line_cache = Analyst(), type(reader.line_cache)()

        async def open_source(folder):
            (own,) = (each for each in self.stories if each.run_id == folder.name)
            if own.poisoned:
                raise ValueError("this target breaks its conductor")
            return own.source or await reader.open_source(Path(self._snapshots, own.run_id), EXAMINING)

        quotas = Quotas(
            daily_microusd=self.daily_microusd,
            audits_at_once=self._dice.choice([1, 2, 64]),
            agents_at_once=self._dice.choice([1, 2, 256, 256]),
        )
        keeper = Keeper(
            self._store, self.disk, process="daemon", quotas=quotas, storing=power, offload=power, now=now, lease=lease
        )
        return spawn(
            supervisor,
            keeper=keeper,
            broker=Broker(HOME.sandbox, owner="daemon", engine=engine, planner=plan_tracing),
            gateway=lambda shared: Gateway(wait_for_credit=True, transport=self.server, shared=shared),
            agents=agents,
            quotas=quotas,
            library=library(),
            models=tuple(each.model for each in self.stories) if lease else (),
            home=HOME,
            open_source=open_source,
            offload=power,
            now=now,
            bring=lease and (lambda run_id: anyio.sleep(0.1)),
        )

    def _status(self, run_id):
        return next(iter(self._store.find(Selection(run_id=run_id))), None)

    async def _client(self, bank, fleet, each):
        """A user who repeats a request until it is answered, also to the next process."""
        await anyio.sleep_until(each.submit_at)
        if self._status(each.run_id) is None:
            await _insist(bank, Accept(each.admission))
            await fleet.tell(Begin(each.run_id))
        if each.cancel_at is not None and each.run_id not in self.spent_when_cancelled:
            await anyio.sleep_until(each.cancel_at)
            await _insist(fleet, Cancel(each.run_id))
            self.spent_when_cancelled[each.run_id] = self._status(each.run_id).agents_spent
        while self._status(each.run_id).run_status == "in_progress":
            await anyio.sleep(10)


async def _insist(address, request):
    while True:
        with contextlib.suppress(ActorError, Refused):
            return await address.ask(request, timeout_s=600)
        await anyio.sleep(1)


def main(kind=Simulation):
    first = int(sys.argv[1])
    endings, faults = Counter(), Counter()
    for seed in range(first, int(sys.argv[2]) if sys.argv[2:] else first + 1):
        simulation = kind(seed)
        endings.update(run.metadata.incomplete_reason or "complete" for run in simulation.run())
        faults += simulation.faults()
        if seed % 500 == 499:
            print(f"up to seed {seed}", flush=True)
    print(f"{endings.total()} audits kept every rule.\nEndings: {dict(endings)}\nInjected: {dict(faults)}")


if __name__ == "__main__":
    main()
