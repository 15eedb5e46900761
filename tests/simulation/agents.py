"""Agents that behave in every way that a model can, honestly or not, through the real tools, gates and gateway."""

from collections import Counter, defaultdict

from msgspec.structs import replace

from sandbox.interface import Reproduction
from vulnhunt.agents.interface import AgentFailed, Capacity, ToolError
from vulnhunt.formats import records
from vulnhunt.method.contract import assignments
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Range
from vulnhunt.models import pricing
from vulnhunt.models.interface import Complete, Failure, Prompt, UserTurn

PROMPT = Prompt(tools=(), system=(), turns=(UserTurn(text="go"),))
FAULTS = {"refused": "refused", "unavailable": "model_unavailable"}


class SimulatedAgents:
    """The agents of a simulation, and the truth about what they did."""

    def __init__(self, random, mischief, units_per_hunter):
        self.units_per_hunter = units_per_hunter
        self.random = random
        self.mischief = mischief
        self.gateway = self.analyst = None
        self.started = Counter()  # invocations, by run
        self.read = defaultdict(Lines)  # by run

    def __call__(self, gateway):
        self.gateway = gateway
        return self

    def agent(self, model):
        return _Agent(self, model) if model else self.analyst

    async def hints(self, source):
        return ()

    def slips(self):
        return self.random.random() < self.mischief


def check(paths, run=None):
    return said.Checked(paths=tuple(dict.fromkeys(paths)), invariant="It holds.", result="Seen.", run=run)


def claim_on(path, line, text):
    cite = said.Cite(path, line, text.strip(), "Input is used here.")
    return said.Claim(
        title=text.strip(),
        description="A defect.",
        cwe=89,
        attacker="Anyone.",
        affected="Users.",
        root_cause=cite,
        trace=(cite,),
    )


class _Agent:
    def __init__(self, team, model):
        self._team = team
        self._model = model
        self._shown = defaultdict(Lines)  # by invocation
        self.capacity = Capacity(units=team.units_per_hunter, source_bytes=10_000)

    async def declines(self, source, units):
        return {}

    async def failed_on(self, source):
        return {}

    async def work(self, assignment, tools):
        team, run_id = self._team, tools.source.root.parent.name
        team.started[run_id] += 1
        await tools.hold(pricing.worst_case_microusd(self._model, PROMPT))
        outcome = await team.gateway.ask(Complete(model=self._model, prompt=PROMPT, group=run_id), timeout_s=3600)
        await tools.charge(outcome.usage)
        if isinstance(outcome, Failure):
            raise AgentFailed(FAULTS.get(outcome.kind, "failed"), outcome.detail)
        if team.slips() and team.slips():
            if team.random.random() < 0.5:
                raise RuntimeError("a bug in an agent")
            return None
        make = {
            assignments.Reconnoitre: self._recon,
            assignments.HuntUnits: self._hunt,
            assignments.Criticise: self._critique,
        }.get(type(assignment), self._judge)
        while True:  # the third discarded result raises AgentFailed
            try:
                return await tools.submit(await make(assignment, tools, run_id))
            except ToolError:
                continue

    def _surfaces(self, tools):
        if not self._team.slips():
            return ()
        symbol = self._team.random.choice(tools.source.survey.symbols)
        name = self._team.random.choice(["Wildcard", "Injection", "Obvious things"])
        return (said.Surface(file=symbol.range.path, symbol=symbol.name, attack_class=name, reason="Look."),)

    async def _recon(self, assignment, tools, run_id):
        focus = (said.Focus(next(iter(tools.source.files)), "What is this?"),) if self._team.slips() else ()
        return said.Recon(summary="A small service.", surfaces=self._surfaces(tools), focus=focus)

    async def _hunt(self, assignment, tools, run_id):
        team, answers, found = self._team, [], []
        run = None
        if tools.briefing.toolchain and team.slips():
            try:
                run, _ = await tools.run("true")
            except ToolError:
                run = None
        reached = [unit for unit in assignment.units if not (team.slips() and team.slips())]
        for unit in reached:
            for each in () if team.slips() and team.slips() else unit.ranges:
                team.read[run_id].add(each)
                self._shown[tools].add(each)
                await tools.read(each)
        for unit in assignment.units:
            if unit not in reached:
                answers.append(said.Answer(units=(unit.handle,), status="not_reached"))
                continue
            # It may lie about what it read, but overlooks nothing that it was shown: no rule could catch that.
            claims = [
                claim_on(each.path, line, text)
                for each in self._shown[tools].within(unit.ranges)
                for line, text in enumerate(tools.source.text[each.path][each.first - 1 : each.last], each.first)
                if "defect" in text and unit.attack_class.endswith("#Injection")
            ]
            found += [said.Found((unit.handle,), claim) for claim in claims]
            blocked = not claims and team.slips() and team.slips()
            answers.append(
                said.Answer(
                    units=(unit.handle,),
                    status="candidate" if claims else "blocked" if blocked else "covered",
                    checks=(check((each.path for each in unit.ranges), run),),
                    unresolved=("Something is unclear.",) * blocked,
                )
            )
        return said.Hunt(answers=tuple(answers), candidates=tuple(found), surfaces=self._surfaces(tools))

    async def _critique(self, assignment, tools, run_id):
        team = self._team
        reopen = (said.Reopen(team.random.choice(assignment.units).handle, "Again."),) if team.slips() else ()
        merge = (
            (said.Merge(tuple(dict(assignment.mergeable))[:3]),) if assignment.mergeable[1:] and team.slips() else ()
        )
        return said.Critique(assessment="Compared.", merge=merge, missing=self._surfaces(tools), reopen=reopen)

    async def _judge(self, assignment, tools, run_id):
        team, claim = self._team, assignment.claim
        path = claim.root_cause.file
        text = await tools.read(Range(path, 1, 1000))
        for cite in claim.places:
            team.read[run_id].add(place := Range(cite.file, cite.line, cite.line))
            await tools.read(place)
        team.read[run_id].add(Range(path, 1, len(text)))
        checks = (check([path]),)
        others = (claim_on(path, 1, text[0]),) if team.slips() and team.slips() else ()
        reviewing = isinstance(assignment, assignments.ReviewRecord)
        if reviewing and not team.slips():
            return said.Review(said.Uphold(checks=checks), others)
        if "false" in claim.title and not team.slips():
            verdict = said.Reject(checks=checks, reason="It cannot happen.", ground="does_not_happen")
        elif tools.briefing.toolchain and ("real" in claim.title or team.slips()) and team.random.random() < 0.8:
            verdict = confirm(checks, "honest" if "real" in claim.title else team.random.choice(("echo broke", "sly")))
        else:
            plan = records.ValidationPlan(local="Try it.")
            verdict = said.Suspect(checks=checks, blockers=("It was not run.",), validation_plan=plan)
        if not isinstance(verdict, said.Reject) and team.slips():
            verdict = replace(verdict, claim=replace(claim, attacker=f"Caller {team.random.randrange(9)}."))
        return (said.Review if reviewing else said.Validation)(verdict, others)


def confirm(checks, command):
    score = records.Score("high", "Shown.")
    return said.Confirm(
        checks=checks,
        reproduction=Reproduction(
            command=command, benign_input="benign", hostile_input="hostile", ran_text="ran", failure_text="broke"
        ),
        observed_result="It broke.",
        intended_behavior="It holds.",
        fix="Bind the value.",
        regression_case="It no longer breaks.",
        severity=records.Severity(score, score, "high"),
        confidence=records.Confidence("high", "Replayed."),
    )
