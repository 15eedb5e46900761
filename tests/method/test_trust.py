import pytest
from msgspec.structs import replace

from tests.method.test_transitions import CHECKS, CONFIRM, Walk, located
from tests.support.targets_in_memory import MemorySource
from vulnhunt.method.contract import evidence, trust
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.contract.assignments import Reconnoitre
from vulnhunt.method.requests import unhunted
from vulnhunt.method.state import events
from vulnhunt.method.target.lines import Lines, Pieces
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Range

DOCUMENTS = ("README.md", "docs/roles.rst", "SECURITY", ".github/SECURITY.md")
OTHERS = ("app.py", "CLAUDE.md", "src/AGENTS.md", ".github/copilot-instructions.md", ".cursor/rules.md")
SOURCE = MemorySource(dict.fromkeys((*DOCUMENTS, *OTHERS), "# Staff may\n# Staff may\n"))
STAFF = said.Trust(actor="Staff", power="all", trusted=True)


def citing(path, line=1):
    return replace(STAFF, cites=(said.Cite(path, line, "Staff may", "Here."),))


@pytest.mark.parametrize(
    ("statement", "topic", "accepted"),
    [
        *((citing(path), "principals", path in DOCUMENTS) for path in (*DOCUMENTS, *OTHERS)),
        (citing("README.md"), "product", False),
        (citing("README.md", 2), "principals", False),
        (replace(citing("README.md", 2), trusted=False), "principals", True),
        (STAFF, "principals", False),
        (replace(STAFF, facts=("staff",)), "principals", True),
        (replace(STAFF, facts=("invented",)), "principals", False),
    ],
)
def test_trust_comes_from_the_operator_or_from_a_document_that_the_change_left_alone(statement, topic, accepted):
    witness = evidence.Witness(
        files=SOURCE.target.files,
        served=Lines(map(SOURCE.target.whole, SOURCE.text)),
        pieces=Pieces(),
        text=SOURCE.text,
        runs=0,
        facts=("staff",),
        masker=Masker(),
        no_sandbox="",
        changed=Lines([Range("README.md", 2, 2)]),
    )
    recon = said.Recon(summary="Read.", trust=(statement,))
    assert any(evidence.problems(Reconnoitre(topic=topic), recon, witness)) != accepted


@pytest.mark.parametrize(
    ("rests_on", "access", "stands"),
    [
        ((), "signed_in", False),
        (("granted",), "signed_in", True),
        (("denied",), "signed_in", False),
        (("granted", "invented"), "signed_in", False),
        (("granted",), "anonymous", False),
        (("fact",), "anonymous", True),
    ],
)
def test_a_rejection_for_trust_needs_somebody_to_have_given_it(rests_on, access, stands):
    settled = {"granted": citing("README.md"), "denied": replace(citing("README.md"), trusted=False)}
    reject = said.Reject(checks=CHECKS, reason="Meant.", ground="trusted", rests_on=rests_on)
    claim = replace(located(2).claim, access=access)
    assert bool(trust.objection(reject, claim, settled, ("fact",), replayed=False)) != stands


@pytest.mark.parametrize("ground", ["harms_nobody", "trusted"])
def test_the_keeper_does_not_let_what_reproduced_be_explained_away(ground):
    walk = Walk().to_validation()
    walk.judge(CONFIRM)
    walk.refuses(walk.judgement(said.Reject(checks=CHECKS, reason="No.", ground=ground)), "trust")


@pytest.mark.parametrize("profile", ["quick", "standard"])
def test_every_reason_of_a_critic_reaches_a_hunter_or_the_report(profile):
    walk = Walk(profile=profile)
    walk.hunt()
    missing = [said.Surface(file="app.py", symbol="view", attack_class="Wildcard", reason=each) for each in "AB"]
    walk.criticise("critic", missing=tuple(missing), reopen=(said.Reopen("u1", "C"), said.Reopen("u1", "D")))
    assert sorted(each.reason for each in unhunted(walk.audit.view())) == [*"ABCD"]
    if profile == "standard":
        told = [work.notes for work in walk.audit.works.values() if work.unit.status == "planned"]
        assert told == [("Reopened by a critic: C D",), ("A", "B")]
        walk.do(events.Advanced("planning"))
        walk.do(events.WaveOpened())
        walk.hunt()
        assert not list(unhunted(walk.audit.view()))
