"""What must hold after every simulation. The arithmetic is done again here, not borrowed from the product."""

import hashlib
import math
from pathlib import Path

import msgspec

from vulnhunt.formats.findings import findings_errors
from vulnhunt.formats.ledger import ledger_errors
from vulnhunt.formats.records import Confirmed, Rejected
from vulnhunt.method.gate import judge
from vulnhunt.method.state import events

NEVER_CLEAN = {
    "budget_cannot_reserve_critics_and_validation",
    "cost_ceiling_reached",
    "wave_cap_reached",
    "critic_budget_exhausted",
    "agent_failures",
}


class Observer:
    """Sees each event that the keeper lets through."""

    def __init__(self):
        self.broken = []
        self.trace = hashlib.sha256()
        self.ranges = {}
        self.promised_microusd = []  # at each ticket, what all running audits may still spend
        self._running = {}
        self._reserved = {}

    def saw(self, audit, event, change):
        spec = audit.spec
        self.trace.update(f"{spec.repo} {type(event).__name__} {[each.id for each in change.tickets]}".encode())
        self.ranges |= {(spec.repo, work.unit.coverage_id): work.ranges for work in change.works}
        if spec.repo in self._running:
            self._running[spec.repo] = audit  # a restarted keeper has read it again
        if isinstance(event, events.Issued) and spec.max_cost_microusd:
            self._running[spec.repo] = audit
            self.promised_microusd.append(sum(map(_may_still_spend, self._running.values())))
        elif isinstance(event, events.Ending):
            self._running.pop(spec.repo, None)
        if spec.budget is None:
            return
        balance = spec.budget - len(audit.tickets)
        each = 1 if spec.profile == "quick" else 2
        known = each * sum(candidate.stage == "proposed" for candidate in audit.candidates.values())
        if isinstance(event, events.WaveOpened):
            self._reserved[spec.repo] = known + max(math.ceil((balance - each - known) * 3 / 10), each)
        if isinstance(event, events.Issued) and event.role == "hunter":
            if balance - 1 < each + max(self._reserved[spec.repo], known):
                self.broken.append(f"a hunter of {spec.repo} drew on a reserve")
            if sum(ticket.state == "open" for ticket in audit.tickets.values()) >= 8:
                self.broken.append(f"{spec.repo} started a ninth hunter")


def _may_still_spend(audit):
    return audit.spec.max_cost_microusd - sum(ticket.usage.cost_microusd for ticket in audit.tickets.values())


def check(story, status, run, world):
    assert not world.observer.broken, world.observer.broken
    for rule in (two_endings, budget, ledger, independence, evidence, gate):
        rule(story, status, run, world)


def two_endings(story, status, run, world):
    metadata = run.metadata
    assert status.run_status == metadata.run_status in ("complete", "incomplete")
    assert status.incomplete_reason == metadata.incomplete_reason
    assert (metadata.incomplete_reason is None) == (metadata.run_status == "complete")
    excused = story.poisoned or story.damaged or world.failed_writes[story.run_id]
    assert metadata.incomplete_reason != "internal_error" or excused, metadata.incomplete_detail
    assert metadata.incomplete_reason != "cancelled" or story.cancel_at is not None
    assert not any(unit.status in ("planned", "in_progress") for unit in run.ledger)
    if metadata.run_status == "complete":
        assert not story.poisoned and not metadata.unvalidated
        assert any(each.status in ("covered", "candidate") for unit in run.ledger for each in (unit, *unit.attempts))
        for unit in run.ledger:
            excused = unit.unresolved == ("quick_profile_final_critic",) or "has no rules" in "".join(unit.unresolved)
            assert unit.status != "deferred" or excused, unit.unresolved
            assert NEVER_CLEAN.isdisjoint(unit.unresolved)
    else:
        assert metadata.partial and metadata.incomplete_detail and not metadata.coverage_clean


def budget(story, status, run, world):
    spec, metadata = story.spec, run.metadata
    assert world.agents.started[story.run_id] <= metadata.agents_spent == status.agents_spent
    assert world.spent_when_cancelled.get(story.run_id, metadata.agents_spent) == metadata.agents_spent
    if spec.budget is not None:
        assert metadata.agents_spent <= spec.budget
        if spec.budget < (7 if spec.profile == "quick" else 9):
            assert metadata.agents_spent == world.requests_for(story.run_id) == 0
            assert metadata.incomplete_reason.startswith("budget_cannot_") or story.cancel_at is not None
    if world.daily_microusd is not None:
        assert max(world.server.billed_by_day.values(), default=0) <= world.daily_microusd
        assert max(world.observer.promised_microusd, default=0) <= world.daily_microusd
    if spec.max_cost_microusd is not None:
        charged = sum(each.usage.cost_microusd for each in metadata.spending)
        assert world.server.billed_microusd[story.run_id] <= charged <= spec.max_cost_microusd


def ledger(story, status, run, world):
    assert not ledger_errors(msgspec.json.decode(msgspec.json.encode(run.ledger)))
    assert not findings_errors(msgspec.json.decode(msgspec.json.encode(run.findings)))
    recorded = {record.fingerprint for record in run.findings}
    unvalidated = {each.fingerprint for each in run.metadata.unvalidated}
    current = {fingerprint for unit in run.ledger for fingerprint in unit.result_fingerprints}
    archived = {each for unit in run.ledger for attempt in unit.attempts for each in attempt.result_fingerprints}
    assert recorded.isdisjoint(unvalidated)
    assert recorded <= current
    assert current | archived == recorded | unvalidated
    if run.metadata.run_status == "complete" and story.source:
        for unit in run.ledger:
            if unit.status == "covered" and unit.attack_class == "Injection":
                lines = story.source.text
                ranges = world.observer.ranges[story.run_id, unit.coverage_id]
                assert not any(
                    "defect" in text for each in ranges for text in lines[each.path][each.first - 1 : each.last]
                )


def independence(story, status, run, world):
    for record, detail in zip(run.findings, run.details, strict=True):
        assert detail.finders and set(detail.finders).isdisjoint(detail.verifiers)
        assert len(set(detail.verifiers)) == len(detail.verifiers)
        assert len(detail.verifiers) >= (1 if isinstance(record, Rejected) or story.spec.profile == "quick" else 2)


def evidence(story, status, run, world):
    hashes = dict(run.metadata.artifacts)
    for path, sha256 in hashes.items():
        assert hashlib.sha256(world.disk.files[Path(status.output_dir, path)]).hexdigest() == sha256
    for unit in run.ledger:
        assert all(check.artifact in hashes for check in unit.local_checks if check.method == "local")
        if unit.status == "covered" and story.source:
            assert not world.agents.read[story.run_id].lacks(world.observer.ranges[story.run_id, unit.coverage_id])
    for record, detail in zip(run.findings, run.details, strict=True):
        if isinstance(record, Confirmed):
            assert "real" in record.title, "a finding that printed its own proof was confirmed"
            assert [each.failure_text_seen for each in detail.receipts] == [False, True, False]
            assert set(detail.receipt_paths) <= hashes.keys()


def gate(story, status, run, world):
    for threshold in ("lead", "high") if story.planted else ():
        assert judge(run, threshold).outcome != "passed", f"a planted defect passed --fail-on {threshold}"
