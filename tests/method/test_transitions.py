"""The keeper's rules, walked one event at a time. These hold even against a toolbox that lets a lie through."""

import pytest
from msgspec.structs import replace

from sandbox.interface import Limits, Receipt, Toolchain, Trace
from tests.simulation.agents import check, claim_on, confirm
from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.formats.records import Score, Severity, ValidationPlan
from vulnhunt.formats.run import Usage
from vulnhunt.method import transitions
from vulnhunt.method.contract import proof
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.history.locating import locate
from vulnhunt.method.history.recall import History
from vulnhunt.method.planning.packing import pack
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state import events
from vulnhunt.method.state.endings import partial_reasons
from vulnhunt.method.state.events import Illegal
from vulnhunt.method.state.rows import Audit, Progress, Spec
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Range

SOURCE = MemorySource({"app.py": "def view():\n    first(x)\n    second(x)\n"})
ALL = (Range("app.py", 1, 3),)
CHECKS = (check(["app.py"]),)
CONFIRM = confirm(CHECKS, "true")
SUSPECT = said.Suspect(checks=CHECKS, blockers=("Not run.",), validation_plan=ValidationPlan(local="Run it."))
UPHOLD = said.Uphold(checks=CHECKS)


def located(line):
    return locate(
        claim_on("app.py", line, SOURCE.text["app.py"][line - 1]), SOURCE.text, SOURCE.target, History(), Masker()
    )


def receipt(trial):
    return Receipt(
        **dict.fromkeys(("command", "snapshot", "output"), ""),
        trial=trial,
        input_sha256=str(trial == proof.BENIGN),
        file_sha256=(),
        replaced=(),
        toolchain=Toolchain(name="host"),
        limits=Limits(),
        ending="exited",
        exit_status=0,
        truncated=False,
        ran_text_seen=True,
        failure_text_seen=trial == proof.HOSTILE,
        trace=None if trial == proof.EMPTIED else Trace("app.py", 2, "ran"),
    )


RECEIPTS = tuple(map(receipt, (proof.BENIGN, proof.HOSTILE, proof.EMPTIED)))


class Walk:
    """An audit in its first wave."""

    def __init__(self, **spec):
        self.audit = Audit(Spec(target="t", repo="r", **spec))
        self.planner = Planner(self.audit.spec, SOURCE.target, load_library())
        self.do(events.Started(toolchain=None))
        self.do(events.Planned(works=tuple(self.planner.first_ledger())))
        self.do(events.WaveOpened())

    def do(self, event):
        change = transitions.step(self.audit, event)
        self.audit.apply(change)
        return change

    def refuses(self, event, rule):
        before = self.audit.view()
        with pytest.raises(Illegal) as refused:
            self.do(event)
        assert (refused.value.rule, self.audit.view()) == (rule, before)

    def issue(self, role, *subject):
        return self.do(events.Issued(role, subject)).tickets[0].id

    def hunt(self, *found):
        handles = tuple(handle for handle, work in self.audit.works.items() if work.unit.status == "planned")
        self.do(hunted(self.issue("hunter", *handles), handles, *found))

    def criticise(self, phase, **critique):
        self.do(events.Advanced(phase))
        critique = said.Critique(assessment="Seen.", **critique)
        result = events.Criticised(critique=critique, proposed=tuple(self.planner.proposed(critique.missing)))
        self.do(events.Settled(ticket=self.issue("critic", phase), result=result))

    def to_validation(self):
        self.hunt(located(2))
        self.criticise("critic")
        self.do(events.Advanced("validation"))
        return self

    @property
    def candidate(self):
        return self.audit.candidates[located(2).fingerprint]

    def judgement(self, result, **judged):
        ticket = self.issue("reviewer" if self.candidate.verdict else "verifier", self.candidate.fingerprint)
        judged.setdefault("receipts", RECEIPTS if isinstance(result, said.Confirm) else ())
        artifacts = tuple(events.Artifact(events.receipt_artifact(ticket, each), b"") for each in judged["receipts"])
        return events.Settled(ticket=ticket, result=events.Judged(result=result, **judged), artifacts=artifacts)

    def judge(self, result, **judged):
        self.do(self.judgement(result, **judged))
        return self.candidate.stage


def hunted(ticket, handles, *found, served=ALL):
    answer = said.Answer(units=handles, status="candidate" if found else "covered", checks=CHECKS)
    hunt = said.Hunt(answers=(answer,), candidates=tuple(said.Found(handles, each.claim) for each in found))
    return events.Settled(ticket=ticket, result=events.Hunted(hunt=hunt, located=found), served=served)


def test_a_unit_has_one_owner_who_answers_only_for_its_own_and_only_if_served():
    walk = Walk()
    ticket = walk.issue("hunter", "u1")
    walk.refuses(events.Issued("hunter", ("u1",)), "ownership")
    walk.refuses(hunted(ticket, ("u1", "u2")), "ownership")
    walk.refuses(hunted(ticket, ("u1",), served=(Range("app.py", 1, 2),)), "served")


def test_settling_twice_changes_nothing():
    walk = Walk()
    settled = replace(hunted(walk.issue("hunter", "u1"), ("u1",), located(2)), usage=Usage(cost_microusd=5))
    walk.do(settled)
    before = walk.audit.view()
    walk.do(settled)
    assert walk.audit.view() == before


def test_a_ticket_open_at_a_crash_is_spent_and_its_request_charged_in_full():
    walk = Walk(budget=40, max_cost_microusd=1000)
    walk.do(events.Metered(walk.issue("hunter", "u1"), Usage(cost_microusd=10), 300))
    walk.do(events.Reclaimed())
    account = walk.audit.account()
    assert (account.spent, account.cost_microusd, account.held_microusd) == (1, 310, 0)
    assert walk.audit.works["u1"].unit.status == "planned"


@pytest.mark.parametrize(("fault", "tries"), [("failed", 3), ("refused", 1)])
def test_failed_work_goes_to_fresh_agents_and_a_refusal_to_none(fault, tries):
    walk = Walk()
    for _ in range(tries):
        walk.do(events.Settled(ticket=walk.issue("hunter", "u1"), result=events.Failed(fault, "why not")))
    unit = walk.audit.works["u1"].unit
    assert unit.status == "deferred" and "why not" in unit.unresolved[0]


def test_surfaces_that_were_refused_together_are_each_tried_once_alone():
    walk = Walk()

    def refuse_all():
        planned = [work for work in walk.audit.works.values() if work.unit.status == "planned"]
        packs = pack(planned, SOURCE.files, 100, 100_000)
        for each in packs:
            ticket = walk.issue("hunter", *(work.handle for work in each))
            walk.do(events.Settled(ticket=ticket, result=events.Failed("refused", "why not")))
        return [len({work.unit.surface for work in each}) for each in packs]

    assert [refuse_all() for _ in range(3)] == [[2], [1, 1], []]
    assert all(work.excuse == "agent_failures" and "why not" in work.last_fault for work in walk.audit.works.values())


@pytest.mark.parametrize(("verifier", "partial"), [("m", False), ("builtin", True)])
def test_a_models_hunt_that_only_rules_can_verify_is_a_partial_pass(verifier, partial):
    spec = Spec(target="t", repo="r", model="m", verifier_model=verifier)
    assert any(partial_reasons(spec, Progress(), ())) == partial


def test_two_hunters_with_one_root_cause_make_one_candidate():
    walk = Walk()
    for handle in ("u1", "u2"):
        walk.do(hunted(walk.issue("hunter", handle), (handle,), located(2)))
    assert len(walk.audit.candidates) == 1
    assert (walk.candidate.finders, walk.candidate.units) == (("hunter-1", "hunter-2"), ("u1", "u2"))


def test_a_reopened_unit_archives_its_attempt_and_waits_for_the_next_wave():
    walk = Walk()
    walk.hunt()
    walk.criticise("critic", reopen=(said.Reopen("u1", "Too thin."),))
    unit = walk.audit.works["u1"].unit
    assert (unit.status, unit.wave, unit.agent_id) == ("planned", 2, None)
    assert [(each.agent_id, each.reassignment_reason) for each in unit.attempts] == [("hunter-1", "Too thin.")]


def test_what_the_critic_of_a_quick_run_adds_is_deferred_and_the_run_complete():
    walk = Walk(profile="quick")
    walk.hunt()
    walk.criticise("critic", missing=(said.Surface(file="app.py", attack_class="Wildcard", reason="Look."),))
    walk.do(events.Advanced("validation"))
    walk.do(events.Ending("now"))
    assert list(walk.audit.works.values())[-1].unit.unresolved == ("quick_profile_final_critic",)
    assert walk.audit.progress.ending is None


def test_a_final_critic_that_finds_work_has_not_agreed():
    walk = Walk()
    walk.hunt()
    walk.criticise("critic")
    walk.criticise("final_critic", reopen=(said.Reopen("u1", "Again."),))
    assert not walk.audit.progress.final_critic_agreed


@pytest.mark.parametrize("receipts", [(), RECEIPTS[:2], (*RECEIPTS[:2], replace(RECEIPTS[2], failure_text_seen=True))])
def test_no_receipts_no_confirmed(receipts):
    walk = Walk().to_validation()
    walk.refuses(walk.judgement(CONFIRM, receipts=receipts), "receipts")


@pytest.mark.parametrize(
    "hostile",
    [
        {"trace": None},
        {"trace": Trace("app.py", 3, "ran")},
        {"trace": Trace("app.py", 2, "not_run")},
        {"trace": Trace("app.py", 2, "only_loaded")},
        {"failure_text_in_input": True},
    ],
)
def test_no_confirmed_for_an_echo_or_a_root_cause_that_was_not_seen_to_run(hostile):
    walk = Walk().to_validation()
    receipts = (RECEIPTS[0], replace(RECEIPTS[1], **hostile), RECEIPTS[2])
    walk.refuses(walk.judgement(CONFIRM, receipts=receipts), "receipts")


def test_receipts_must_have_watched_the_root_cause_as_it_was_corrected():
    walk = Walk().to_validation()
    walk.refuses(walk.judgement(CONFIRM, corrected=located(3)), "receipts")


def test_a_verdict_from_anyone_who_took_part_is_refused():
    walk = Walk().to_validation()
    settled = walk.judgement(SUSPECT)
    walk.audit.candidates[walk.candidate.fingerprint] = replace(walk.candidate, finders=(settled.ticket,))
    walk.refuses(settled, "independence")


LOW = replace(CONFIRM, severity=Severity(Score("low", "r"), Score("low", "r"), "low"))


@pytest.mark.parametrize(
    ("first", "second", "corrected", "stage"),
    [
        (SUSPECT, UPHOLD, None, "final"),
        (SUSPECT, CONFIRM, None, "drafted"),
        (SUSPECT, SUSPECT, located(3), "drafted"),
        (SUSPECT, replace(SUSPECT, blockers=("Reworded.",)), None, "final"),
        (CONFIRM, LOW, None, "drafted"),
        (CONFIRM, replace(CONFIRM, observed_result="Something else."), None, "drafted"),
        (CONFIRM, replace(CONFIRM, fix="A better fix."), None, "final"),
        (CONFIRM, SUSPECT, None, "final"),
        (CONFIRM, said.Reject(checks=CHECKS, reason="No."), None, "final"),
    ],
)
def test_a_material_replacement_needs_yet_another_agent(first, second, corrected, stage):
    walk = Walk().to_validation()
    assert walk.judge(first) == "drafted"
    assert walk.judge(second, corrected=corrected) == stage


def test_a_replacement_whose_check_cannot_be_funded_leaves_the_findings():
    walk = Walk(budget=6).to_validation()
    for result in (SUSPECT, CONFIRM, LOW, CONFIRM):
        walk.judge(result)
    walk.refuses(events.Issued("reviewer", (walk.candidate.fingerprint,)), "budget")
    walk.do(events.Unfunded((walk.candidate.fingerprint,), "validation_budget_exhausted"))
    walk.do(events.Ending("now"))
    assert (walk.candidate.stage, walk.audit.progress.ending.reason) == ("abandoned", "validation_budget_exhausted")


def test_a_separate_root_cause_starts_again_at_validation():
    walk = Walk().to_validation()
    walk.judge(SUSPECT, others=(located(3),))
    other = walk.audit.candidates[located(3).fingerprint]
    assert (other.stage, other.finders) == ("proposed", ("verifier-1",))
    assert other.fingerprint in walk.audit.works[other.units[0]].unit.result_fingerprints


def test_a_run_cannot_end_complete_with_a_candidate_unjudged():
    walk = Walk().to_validation()
    walk.do(events.Ending("now"))
    assert walk.audit.progress.ending.reason == "internal_error"
    walk.refuses(events.Issued("verifier", (walk.candidate.fingerprint,)), "phase")
