"""The queue of a shared database, on the virtual clock. The epochs are in the real table, where the fence looks."""

import itertools
from dataclasses import dataclass

import anyio
from msgspec.structs import replace

from vulnhunt.models.specs import identity
from vulnhunt.store.hosts import Beat, Claim, Needs, Waiting
from vulnhunt.store.interface import Passing
from vulnhunt.store.tables import Reader


@dataclass
class Job:
    number: int
    needs: Needs
    member: object = None  # who fetched it
    lease: int = 0  # and under which


class Jobs:
    def __init__(self, db):
        self.db = db
        self.of_run = {}
        self.leases = {}  # each with its host, and when that was last heard
        self.shut_until = {}
        self.numbers = itertools.count(1)
        self.takeovers = 0

    def owner(self, run_id):
        return self.of_run[run_id].member if run_id in self.of_run else None

    def renew(self, run_id, ending):
        """A fresh job, unless the run has ended."""
        self.of_run.pop(run_id, None)
        if run_id in Reader(self.db).unfinished():
            admission = Reader(self.db).admission(run_id)
            models = identity(admission.model), identity(admission.verifier_model)
            needs = Needs(ending=ending) if ending else Needs(models=models, sandbox=True)
            self.of_run[run_id] = job = Job(next(self.numbers), needs)
            self.db.run("UPDATE runs SET epoch = ? WHERE run_id = ?", job.number, run_id)


class Member:
    """One process's side."""

    def __init__(self, jobs):
        self._jobs = jobs
        self._lease = 0

    def beat(self, host, claims):
        jobs, now = self._jobs, anyio.current_time()
        if self._lease not in jobs.leases:
            self._lease = next(jobs.numbers)
        jobs.leases[self._lease] = host, now
        for run_id, job in list(jobs.of_run.items()):
            is_orphan = job.member and job.lease not in jobs.leases
            if is_orphan or (job.member is self and claims.get(run_id) != job.number):
                jobs.renew(run_id, job.needs.ending)
                jobs.takeovers += bool(is_orphan and run_id in jobs.of_run)
        new = jobs.db.rows("SELECT run_id, held FROM runs WHERE run_status = 'in_progress' AND epoch = 0")
        for run_id in (run_id for run_id, held in new if not held):
            jobs.renew(run_id, None)
        queues = {}
        for job in (each for each in jobs.of_run.values() if not each.member):
            queues.setdefault(job.needs, []).append(job.number)
        ours = {job.number for job in jobs.of_run.values() if job.lease == self._lease}
        return Beat(
            lost={run_id: epoch for run_id, epoch in claims.items() if epoch not in ours},
            hosts=tuple(replace(each, silent_s=now - heard) for each, heard in jobs.leases.values()),
            waiting=tuple(Waiting(needs.queue, needs, len(its), its[0], False) for needs, its in queues.items()),
            held=sum(held for _, held in new),
            silent_s=max(now - heard for _, heard in jobs.leases.values()),
            back_offs={model: until - now for model, until in jobs.shut_until.items() if until > now},
        )

    def expel(self, lease_s):
        since = anyio.current_time() - lease_s
        self._jobs.leases = {key: lease for key, lease in self._jobs.leases.items() if lease[1] >= since}

    def take(self, queue):
        if self._lease not in self._jobs.leases:
            raise Passing("there is no such worker")
        for run_id, job in self._jobs.of_run.items():
            if not job.member and job.needs.queue == queue:
                job.member, job.lease = self, self._lease
                return Claim(run_id, job.number, queue, job.needs)
        return None

    def recall(self, run_id, ending):
        if run_id not in self._jobs.of_run or not self._jobs.of_run[run_id].needs.ending:
            self._jobs.renew(run_id, ending)

    def back_off(self, model, wait_s):
        self._jobs.shut_until[model] = max(self._jobs.shut_until.get(model, 0), anyio.current_time() + wait_s)
