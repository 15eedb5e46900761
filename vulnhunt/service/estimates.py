"""What a plan would take, in agents, tokens and money. No model is called."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from actors import Address
from vulnhunt.analyst.analysis import EXAMINING
from vulnhunt.audit import plans
from vulnhunt.audit.agents import RealAgents
from vulnhunt.audit.context import Context, open_context
from vulnhunt.audit.offloading import Threads
from vulnhunt.formats.run import Usage
from vulnhunt.method.state import budget
from vulnhunt.method.state.events import Planned
from vulnhunt.method.state.rows import Work
from vulnhunt.method.target.classes import Library
from vulnhunt.method.target.lines import Lines
from vulnhunt.models.interface import Model
from vulnhunt.models.pricing import BYTES_PER_TOKEN, priced
from vulnhunt.service.config import Config
from vulnhunt.source.reader import open_source
from vulnhunt.store.rows import Admission

# The shape of a conversation that the estimate assumes. docs/models.md says how far to trust it.
_TURNS = 6
_OPENING_TOKENS = 9000
_OUTPUT_TOKENS_PER_TURN = 1200
_READ_TOKENS_PER_TURN = 2000


class Estimate(NamedTuple):
    hunters: int
    candidates: int  # that can be verified: those of earlier runs, and one for each hunter
    usage: Usage


class Outlook(NamedTuple):
    """The plan that the survey alone gives."""

    context: Context
    plan: Planned
    packs: Sequence[Sequence[Work]]

    @property
    def automatic_budget(self) -> int:
        return budget.automatic(len(self.packs), self.context.admission.spec.profile, len(self.plan.carried))

    def estimate(self, agents_max: int | None = None, microusd_max: int | None = None) -> Estimate:
        """Of what fits under these ceilings, which it never passes."""
        context, profile, carried = self.context, self.context.admission.spec.profile, len(self.plan.carried)
        recon = _times(budget.RECON_AGENTS, _conversation(context.model))
        used = recon + _times(budget.critics(profile), _conversation(context.model))
        affordable = len(self.packs) if agents_max is None else budget.first_wave(agents_max, profile, carried)[1]

        def fits(more: Usage) -> bool:
            return microusd_max is None or (used + more).cost_microusd <= microusd_max

        if not fits(Usage()):
            return Estimate(0, 0, Usage())
        hunting, hunters = Usage(), 0
        share = microusd_max and (microusd_max - recon.cost_microusd) * budget.HUNTERS_MONEY_PERCENT // 100
        for pack in self.packs[:affordable]:
            more = hunting + _conversation(context.model, self._source_bytes(pack) // BYTES_PER_TOKEN)
            if not fits(more) or (share is not None and more.cost_microusd > share):
                break
            hunting, hunters = more, hunters + 1
        used += hunting
        each, candidates = budget.verifiers(profile), hunters + carried
        if agents_max is not None:
            candidates = min(candidates, (agents_max - budget.RECON_AGENTS - budget.critics(profile) - hunters) // each)
        verifying = _times(each, _conversation(context.verifier_model))
        if microusd_max is not None and verifying.cost_microusd:
            candidates = min(candidates, (microusd_max - used.cost_microusd) // verifying.cost_microusd)
        return Estimate(hunters, candidates, used + _times(candidates, verifying))

    def _source_bytes(self, pack: Sequence[Work]) -> int:
        files, ranges = self.context.source.files, Lines(each for work in pack for each in work.ranges).ranges()
        return sum(files[each.path].size * each.lines // files[each.path].lines for each in ranges)


async def outlook_of(admission: Admission, snapshot: Path, config: Config, library: Library) -> Outlook:
    context = await open_context(admission, await open_source(snapshot, EXAMINING), library, config.models.values())
    nowhere = Address[object]("no gateway", capacity=1)
    nowhere.close()
    hunter = RealAgents(nowhere, library, config.agents).agent(context.model)
    plan = await plans.draw_up(context, hunter, Threads(1))
    return Outlook(context, plan, plans.packs(context, hunter, plan.works))


def _times(count: int, usage: Usage) -> Usage:
    return sum([usage] * count, Usage())


def _conversation(model: Model | None, source_tokens: int = 0) -> Usage:
    """Each turn sends all the earlier ones again, which a cache serves."""
    if model is None:
        return Usage()
    growth = _OUTPUT_TOKENS_PER_TURN + _READ_TOKENS_PER_TURN
    sizes = [_OPENING_TOKENS + source_tokens + turn * growth for turn in range(_TURNS)]
    usage = Usage(
        input_tokens=sum(sizes),
        cached_tokens=sum(sizes[:-1]),
        cache_write_tokens=sizes[-1],
        output_tokens=_TURNS * _OUTPUT_TOKENS_PER_TURN,
    )
    return priced(model, usage)
