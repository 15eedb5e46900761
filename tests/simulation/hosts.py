"""The fleets of `fleet`, on several hosts that are killed, stall in the middle of a write, and lose the database.

python -m tests.simulation.hosts 4711          # one seed
python -m tests.simulation.hosts 0 1000        # a range of seeds
"""

import copy
from collections import Counter
from contextvars import ContextVar

import anyio
from msgspec.structs import replace

from actors import Supervisor
from tests.simulation import fleet
from tests.simulation.outside import Disk, Engine, Power
from tests.simulation.queue import Jobs, Member
from vulnhunt.audit.fleet import Refrain
from vulnhunt.audit.keeper.lease import Lease
from vulnhunt.store import fence
from vulnhunt.store.hosts import Host
from vulnhunt.store.interface import Fenced, Unreachable

LEASE_S = 6

_process = ContextVar("process")


class Machine(Power):
    """One life of a host. A call that it makes while it is stalled reaches the database when the stall ends."""

    def __init__(self, random, before_write, member):
        super().__init__(random, before_write)
        self.member = member
        self.stalled_until = self.parted_until = 0
        self.life = anyio.CancelScope()

    async def __call__(self, function, *args):
        if anyio.current_time() < self.stalled_until:
            await anyio.sleep_until(self.stalled_until)
        if anyio.current_time() < self.parted_until:
            raise Unreachable("there is no route to the database")
        return await super().__call__(function, *args)


class Farm(fleet.Simulation):
    MODULE = "hosts"

    def __init__(self, seed):
        super().__init__(seed)
        self.stories = [each for each in self.stories if not each.on_disk] or [fleet.story("run", ["real"])]
        for each in self.stories:
            each.spec = replace(each.spec, max_cost_microusd=each.spec.max_cost_microusd or self.daily_microusd)
        self.disk = Disk({each.run_id: each.manifest for each in self.stories}, self._write_of)
        self.jobs = Jobs(self._store._db)
        self.struck = Counter()
        self._hosts = {}  # the machine, bank and fleet of each that is up
        self._ended = set()
        saw, publish = self.observer.saw, self.disk.publish
        # What a former owner does in its own memory counts for nothing.
        self.observer.saw = lambda audit, *step: self._is_owner(audit.spec.repo) and saw(audit, *step)
        self.disk.publish = lambda folder, run: publish(folder, self._past_the_fence(run) if folder else run)

    def _is_owner(self, run_id):
        return self.jobs.owner(run_id) is _process.get().member

    def _wrote(self, run_id):
        if not self._is_owner(run_id):
            self.observer.broken.append(f"a former owner wrote to {run_id}")
        if run_id in self._ended:
            self.observer.broken.append(f"{run_id} was written after its ending")
        if self.observer.broken:
            self._limit.cancel()

    def _past_the_fence(self, run):
        fence.check_files(self.jobs.db, run.metadata.run_id)
        self._wrote(run.metadata.run_id)
        return run

    def _commit(self, commit, updates, day):
        try:
            super()._commit(commit, updates, day)
        except Fenced:
            self.struck["stale_commits"] += 1
            raise
        for each in updates:
            self._wrote(each.status.run_id)
            self._ended |= {each.status.run_id} if each.status.phase == "ended" else set()

    def requests_for(self, run_id):
        """A host tries a model before it takes the model's runs."""
        return self.server.requests[run_id] - self.server.pings[run_id]

    def faults(self):
        return self.struck + Counter(crashes=self.crashed.total(), takeovers=self.jobs.takeovers)

    async def _lives(self):
        with anyio.move_on_after(fleet.DEADLINE_S / 10) as self._limit:
            async with anyio.create_task_group() as farm:
                for number in range(self._dice.choice([2, 3])):
                    farm.start_soon(self._host, number)
                farm.start_soon(self._strike)
                async with anyio.create_task_group() as clients:
                    for each in self.stories:
                        clients.start_soon(self._client, _Any(self, 1), _Any(self, 2), each)
                # Whoever is still stalled gets to try its write.
                await anyio.sleep_until(max(machine.stalled_until for machine, *_ in self._hosts.values()) + 1)
                farm.cancel_scope.cancel()
        assert not self.observer.broken, self.observer.broken
        assert not self._limit.cancelled_caught, "a run never ended"

    async def _host(self, number):
        while True:
            _process.set(machine := Machine(self._dice, self._disk_fault, Member(self.jobs)))
            host = Host(name=str(number), version="0", lease_s=LEASE_S, daily_microusd=self.daily_microusd)
            engine = Engine(self._dice, 0.02, present=not number or self._dice.random() < 0.8)
            async with Supervisor() as supervisor:
                lease = Lease(machine.member, host, machine, is_daemon=True)
                actors, its_fleet = self._spawn(supervisor, machine, engine, copy.copy(self.agents), lease)
                self._hosts[number] = machine, actors.bank, its_fleet
                try:
                    with machine.life:
                        while True:
                            await its_fleet.tell(Refrain(""))
                            await anyio.sleep(5)
                finally:
                    machine.cut = True
            await anyio.sleep(self._dice.uniform(0, 2 * LEASE_S))

    async def _strike(self):
        """Mostly at a host that has work."""
        for _ in range(self._dice.choice([1, 2, 4])):
            await anyio.sleep(self._dice.uniform(2, 20))
            machines = [machine for machine, *_ in self._hosts.values()]
            busy = [each for each in machines if any(job.member is each.member for job in self.jobs.of_run.values())]
            victim, until = self._dice.choice(busy or machines), anyio.current_time() + self._dice.uniform(1, 25)
            self.struck[fault := self._dice.choice(["kills", "stalls", "stalls", "partitions", "outages"])] += 1
            if fault == "kills":
                victim.cut = True
                victim.life.cancel()
            elif fault == "stalls":
                victim.stalled_until = max(until, victim.stalled_until)
            else:
                for each in machines if fault == "outages" else [victim]:
                    each.parted_until = until


class _Any:
    """The address of an actor on whichever host a user happens to reach."""

    def __init__(self, farm, place):
        self._choose = lambda: farm._dice.choice(list(farm._hosts.values()))[place]

    async def ask(self, request, timeout_s):
        return await self._choose().ask(request, timeout_s=timeout_s)

    async def tell(self, message):
        """A host learns of a new run from the queue too."""


if __name__ == "__main__":
    fleet.main(Farm)
