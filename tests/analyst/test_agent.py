import pytest
from msgspec.structs import replace

from sandbox.interface import File, Toolchain
from tests.support.analyst_tools import AnalystTools, lead_at, sandbox_for, source_of
from vulnhunt.agents.interface import AgentFailed, ToolError
from vulnhunt.analyst.agent import Analyst
from vulnhunt.analyst.interface import Analysis, Coverage, Place
from vulnhunt.analyst.roles.leads import claim_of
from vulnhunt.analyst.roles.verifier import NO_RULE
from vulnhunt.formats.records import ValidationPlan
from vulnhunt.method.contract.assignments import (
    Criticise,
    HuntUnits,
    Pointer,
    Reconnoitre,
    ReviewRecord,
    UnitBrief,
    Validate,
)
from vulnhunt.method.contract.submissions import Confirm, Suspect, Uphold
from vulnhunt.method.target.classes import BUSINESS_LOGIC, INJECTION
from vulnhunt.method.target.survey import Range

pytestmark = pytest.mark.anyio

FILES = {
    "app.py": """import flask, store
app = flask.Flask(__name__)

@app.get("/find")
def find():
    return store.rows(flask.request.args["q"])

@app.get("/about")
def about():
    return "About"
""",
    "store.py": """import sqlite3
def rows(name):
    return sqlite3.connect(":memory:").execute(f"SELECT '{name}'").fetchall()  # find
""",
    "main.rs": "fn main() {}\n",
    "many.py": "x = 1\n" * 600,
}
FIND, ABOUT, STORE = Range("app.py", 4, 6), Range("app.py", 8, 10), Range("store.py", 1, 3)
RULES = (Coverage(attack_class=INJECTION, language="python", rules=("python.sql", "python.command")),)
BARE = Toolchain(name="host", tools=(("python3", "3.11"),))


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def source(tmp_path_factory):
    return await source_of(tmp_path_factory.mktemp("agent"), FILES)


@pytest.fixture(scope="module")
async def lead(source):
    return await lead_at(source, "find")


@pytest.fixture(scope="module")
async def claim(source, lead):
    return await claim_of(lead, AnalystTools(source))


def analyst(*leads, skipped=()):
    async def analyse(source):
        return Analysis(leads=leads, skipped=skipped, coverage=RULES)

    return Analyst(analyse)


def unit(handle, *ranges, attack_class=INJECTION):
    return UnitBrief(handle=handle, surface="-", boundary="-", attack_class=attack_class, ranges=ranges)


async def result(agent, assignment, tools):
    await agent.work(assignment, tools)
    return tools.submitted[-1]


async def test_it_declines_what_it_has_no_rules_for(source):
    units = [unit("u1", FIND), unit("u2", FIND, attack_class=BUSINESS_LOGIC), unit("u3", Range("main.rs", 1, 1))]
    declined = await analyst().declines(source, units)
    assert list(declined) == ["u2", "u3"]
    assert 'no rules for "Business logic" in python' in declined["u2"]
    assert 'no rules for "Injection" in rust' in declined["u3"]


async def test_a_lead_is_a_candidate_on_each_unit_that_it_passes_through(source, lead):
    tools = AnalystTools(source)
    units = (unit("u1", FIND), unit("u2", ABOUT), unit("u3", STORE), unit("u4", FIND, attack_class=BUSINESS_LOGIC))
    hunt = await result(analyst(lead), HuntUnits(units=units), tools)
    assert [each.status for each in hunt.answers] == ["candidate", "covered", "candidate", "blocked"]
    assert "python.sql, python.command" in hunt.answers[1].checks[0].invariant
    [found] = hunt.candidates
    assert found.units == ("u1", "u3")
    assert not tools.served.lacks([FIND, ABOUT, STORE])
    for cite in found.claim.cites:
        assert cite.quote in FILES[cite.file].splitlines()[cite.line - 1]


async def test_a_file_that_was_not_analysed_is_never_covered(source, lead):
    agent = analyst(lead, skipped=(("app.py", "it took too long"),))
    hunt = await result(agent, HuntUnits(units=(unit("u1", FIND), unit("u2", ABOUT))), AnalystTools(source))
    assert [each.status for each in hunt.answers] == ["candidate", "blocked"]
    assert all("app.py: it took too long" in each.unresolved[0] for each in hunt.answers)


async def test_a_lead_that_cannot_be_cited_costs_only_its_own_unit(source, lead):
    blank = replace(lead, trace=(lead.trace[0], Place("app.py", 7, "A blank line."), lead.trace[1]))
    hunt = await result(analyst(blank), HuntUnits(units=(unit("u1", FIND), unit("u2", ABOUT))), AnalystTools(source))
    assert [each.status for each in hunt.answers] == ["blocked", "covered"]
    assert "store.py:3" in hunt.answers[0].unresolved[0]


async def test_a_known_root_cause_hides_no_other_on_its_line(source, lead):
    twin = replace(lead, title="Another defect", cwe=78)
    assignment = HuntUnits(units=(unit("u1", FIND),), skip=(Pointer("store.py", 3, lead.title),))
    hunt = await result(analyst(lead, twin), assignment, AnalystTools(source))
    assert [each.claim.title for each in hunt.candidates] == ["Another defect"]


async def test_leads_that_do_not_fit_in_one_submission_are_disclosed(source, lead):
    places = [Place("many.py", line, "Here.") for line in range(1, 601)]
    many = [replace(lead, root_cause=place, trace=(place,)) for place in places]
    units = (unit("u1", Range("many.py", 1, 600)), unit("u2", FIND))
    hunt = await result(analyst(*many, lead), HuntUnits(units=units), AnalystTools(source))
    assert (len(hunt.candidates), hunt.answers[1].status) == (500, "not_reached")
    assert "100 more" in hunt.answers[0].unresolved[0]


async def test_the_critic_asks_for_a_missing_unit_until_there_is_one(source, lead):
    agent = analyst(lead)
    first = await result(agent, Criticise(final=False, units=(unit("u1", ABOUT),)), AnalystTools(source))
    assert {each.file for each in first.missing} == {"app.py", "store.py"}
    units = (unit("u1", Range("app.py", 1, 10)), unit("u2", STORE))
    final = await result(agent, Criticise(final=True, units=units), AnalystTools(source))
    assert (final.missing, final.reopen) == ((), ())


async def test_the_critic_keeps_to_the_scope(source, lead):
    critique = await result(analyst(lead), Criticise(final=False, units=()), AnalystTools(source, scope=("main.rs",)))
    assert critique.missing == ()


@pytest.mark.parametrize(
    ("topic", "fact"),
    [
        ("product", "use flask"),
        ("principals", "No guard is declared on /find and /about"),
        ("surfaces", "2 HTTP handlers"),
        ("execution", "no engine answers"),
    ],
)
async def test_reconnaissance_states_what_the_survey_shows(source, lead, topic, fact):
    recon = await result(analyst(lead), Reconnoitre(topic=topic), AnalystTools(source, no_sandbox="no engine answers"))
    assert fact in recon.summary


async def test_reconnaissance_asks_for_a_unit_where_the_plan_would_have_none(source, lead):
    recon = await result(analyst(replace(lead, entry_point=None)), Reconnoitre(topic="surfaces"), AnalystTools(source))
    assert [(each.file, each.attack_class) for each in recon.surfaces] == [("store.py", INJECTION)]


async def test_hints_point_at_both_ends(source, lead):
    assert [(each.file, each.line) for each in await analyst(lead).hints(source)] == [("store.py", 3), ("app.py", 4)]


@pytest.mark.parametrize(
    ("briefing", "changes", "blocker"),
    [
        ({"no_sandbox": "no engine answers"}, {}, "no sandbox: no engine answers"),
        ({"toolchain": BARE}, {}, "lacks the package flask. `vulnhunt sandbox build TARGET`"),
        ({"toolchain": Toolchain(name="node")}, {}, "has no Python"),
        ({"toolchain": BARE}, {"blocker": "Only its owner knows."}, "Only its owner knows."),
    ],
)
async def test_a_known_obstacle_is_named_with_no_container(source, lead, claim, briefing, changes, blocker):
    tools = AnalystTools(source, **briefing)
    verdict = (await result(analyst(replace(lead, **changes)), Validate(claim=claim), tools)).result
    assert blocker in verdict.blockers[0]
    assert tools.runs == 0


async def test_a_claim_with_no_rule_is_neither_rejected_nor_confirmed(source, lead, claim):
    other = replace(claim, cwe=639)
    tools = AnalystTools(source)
    verdict = (await result(analyst(lead), Validate(claim=other), tools)).result
    assert verdict.blockers == (NO_RULE,)
    assert all(tools.served.has(cite.file, cite.line) for cite in other.cites)
    review = await result(analyst(lead), ReviewRecord(claim=other, verdict=verdict), AnalystTools(source))
    assert isinstance(review.result, Uphold)
    theirs = Suspect(checks=verdict.checks, blockers=("Unknown.",), validation_plan=ValidationPlan(local="Ask."))
    review = await result(analyst(lead), ReviewRecord(claim=other, verdict=theirs), AnalystTools(source))
    assert review.result.blockers == (NO_RULE,)


async def test_a_refused_result_is_a_failure_and_not_a_crash(source):
    class Refusing(AnalystTools):
        async def submit(self, submission):
            raise ToolError("wrong")

    with pytest.raises(AgentFailed, match="wrong"):
        await analyst().work(Reconnoitre(topic="product"), Refusing(source))


@pytest.mark.docker
async def test_a_models_claim_is_confirmed_only_as_the_rules_derive_it(source, lead, claim, tmp_path):
    theirs = replace(claim, title="Total takeover", cwe=564, trace=claim.trace[1:])
    async with sandbox_for(source, tmp_path) as sandbox:
        tools = AnalystTools(source, sandbox)
        verdict = (await result(analyst(lead), Validate(claim=theirs), tools)).result

        class Flaky(AnalystTools):
            async def replay(self, reproduction, traced):
                return ("with the hostile input, failure_text did not appear",)

        fallback = (await result(analyst(lead), Validate(claim=claim), Flaky(source, sandbox))).result
    assert isinstance(verdict, Confirm)
    assert verdict.claim == claim
    assert "was not accepted. with the hostile input" in fallback.blockers[0]

    async def reviewed(verdict, receipts):
        assignment = ReviewRecord(claim=claim, verdict=verdict, receipts=receipts)
        return (await result(analyst(lead), assignment, AnalystTools(source))).result

    assert isinstance(await reviewed(verdict, tools.receipts), Uphold)
    assert "receipts do not prove it" in (await reviewed(verdict, ())).blockers[0]
    files = (*verdict.reproduction.files[:-1], File("serve.py", "print('BOUNDARY FAILED')"))
    edited = replace(verdict, reproduction=replace(verdict.reproduction, files=files))
    assert "did not write" in (await reviewed(edited, tools.receipts)).blockers[0]
