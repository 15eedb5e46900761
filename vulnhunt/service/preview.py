"""What an audit would do and cost, from the survey alone. No model is called and nothing is kept."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from actors import Address
from vulnhunt.agents.library import load_library
from vulnhunt.analyst.analysis import EXAMINING
from vulnhunt.audit import plans
from vulnhunt.audit.agents import RealAgents
from vulnhunt.audit.context import Context, open_context
from vulnhunt.audit.offloading import Threads
from vulnhunt.formats.run import Profile, Usage
from vulnhunt.formats.units import Unit
from vulnhunt.method.state import budget
from vulnhunt.method.state.budget import Reserves, Stop
from vulnhunt.method.state.rows import Work
from vulnhunt.method.target.lines import Lines
from vulnhunt.models.interface import Model
from vulnhunt.models.pricing import BYTES_PER_TOKEN, priced
from vulnhunt.service import places
from vulnhunt.service.config import Config
from vulnhunt.service.intake import Intake, new_run_id
from vulnhunt.service.orders import Order
from vulnhunt.service.runtime import own_user
from vulnhunt.source.reader import open_source

# The shape of a conversation that the estimate assumes. docs/models.md says how far to trust it.
_TURNS = 6
_OPENING_TOKENS = 9000
_OUTPUT_TOKENS_PER_TURN = 1200
_READ_TOKENS_PER_TURN = 2000
_CANDIDATES_PER_HUNTER = 1


class Preview(Struct, frozen=True, kw_only=True):
    repo: str
    profile: Profile
    model: str
    verifier_model: str
    budget: int | None
    max_cost_usd: float | None
    refusal: Stop | None
    notices: tuple[str, ...]
    files: int
    entry_points: int
    units_by_status: dict[str, int]
    reconnaissance: int
    reserves: Reserves
    hunters_needed: int
    hunters_funded: int
    lines_planned: int
    lines_funded: int
    share_funded: float
    estimated_tokens: int  # of the funded part, as is the cost
    estimated_cost_usd: float | None  # None where a price is unknown
    units: tuple[Unit, ...]


async def preview(order: Order, config: Config, model_url: str | None) -> Preview:
    library = load_library(config.class_files)
    intake = Intake(config, library, places.home(), model_url)
    with tempfile.TemporaryDirectory(prefix="vulnhunt-plan-") as scratch:
        admission = await intake.admit(order, new_run_id(), Path(scratch, "snapshot"), own_user())
        source = await open_source(Path(scratch, "snapshot"), EXAMINING)
        context = await open_context(admission, source, library, config.models.values())
        nowhere = Address[object]("no gateway", capacity=1)
        nowhere.close()
        hunter = RealAgents(nowhere, library, config.agents).agent(context.model)
        plan = await plans.draw_up(context, hunter, Threads(1))
    spec, packs = admission.spec, plans.packs(context, hunter, plan.works)
    refusal = budget.gate(spec.budget, spec.profile)
    reserves, affordable = Reserves(), len(packs)
    if spec.budget is not None and not refusal:
        reserves, affordable = budget.first_wave(spec.budget, spec.profile, len(plan.carried))
    funded, usage = (0, Usage()) if refusal else _spend(context, packs[:affordable])
    lines_planned, unfunded = _lines(packs), _lines(packs[funded:])
    return Preview(
        repo=spec.repo,
        profile=spec.profile,
        model=spec.model,
        verifier_model=spec.verifier_model,
        budget=spec.budget,
        max_cost_usd=admission.metadata.max_cost_usd,
        refusal=refusal,
        notices=(*admission.metadata.notices, *(() if refusal else plan.notices)),
        files=len(context.source.files),
        entry_points=len(context.source.survey.entry_points),
        units_by_status=dict(Counter(work.unit.status for work in plan.works)),
        reconnaissance=budget.RECON_AGENTS,
        reserves=reserves,
        hunters_needed=len(packs),
        hunters_funded=funded,
        lines_planned=lines_planned,
        lines_funded=lines_planned - unfunded,
        share_funded=round(1 - unfunded / lines_planned, 3) if lines_planned else 0.0,
        estimated_tokens=usage.input_tokens + usage.output_tokens,
        estimated_cost_usd=None if usage.unpriced else round(usage.cost_microusd / 1e6, 2),
        units=tuple(sorted((work.unit for work in plan.works), key=lambda unit: unit.coverage_id)),
    )


def _lines(packs: Sequence[Sequence[Work]]) -> int:
    return sum(each.lines for each in Lines(each for pack in packs for work in pack for each in work.ranges).ranges())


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


def _spend(context: Context, packs: Sequence[Sequence[Work]]) -> tuple[int, Usage]:
    """How many of these hunters the money ceiling allows, and what the run would then use."""
    spec, files = context.admission.spec, context.source.files
    recon = sum([_conversation(context.model)] * budget.RECON_AGENTS, Usage())
    hunting, funded = Usage(), 0
    for pack in packs:
        ranges = Lines(each for work in pack for each in work.ranges).ranges()
        size = sum(files[each.path].size * each.lines // files[each.path].lines for each in ranges)
        more = hunting + _conversation(context.model, size // BYTES_PER_TOKEN)
        ceiling = spec.max_cost_microusd
        if ceiling and more.cost_microusd > (ceiling - recon.cost_microusd) * budget.HUNTERS_MONEY_PERCENT // 100:
            break
        hunting, funded = more, funded + 1
    verifiers = funded * _CANDIDATES_PER_HUNTER * budget.verifiers(spec.profile)
    if spec.budget is not None:
        verifiers = min(verifiers, spec.budget - budget.RECON_AGENTS - budget.critics(spec.profile) - funded)
    checking = [_conversation(context.model)] * budget.critics(spec.profile)
    return funded, sum([*checking, *[_conversation(context.verifier_model)] * verifiers], recon + hunting)
