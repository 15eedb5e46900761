"""What an audit would do and cost, from the survey alone. No model is called and nothing is kept."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from vulnhunt.agents.library import load_library
from vulnhunt.formats.run import Profile, Usage
from vulnhunt.formats.units import Unit
from vulnhunt.method.state import budget
from vulnhunt.method.state.budget import Reserves, Stop
from vulnhunt.method.state.rows import Work
from vulnhunt.method.target.lines import Lines
from vulnhunt.service import places
from vulnhunt.service.config import Config
from vulnhunt.service.estimates import outlook_of
from vulnhunt.service.intake import Intake, new_run_id
from vulnhunt.service.orders import Order
from vulnhunt.service.runtime import own_user
from vulnhunt.service.stored_runs import open_folders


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
    candidates_assumed: int  # those of earlier runs, and one for each funded hunter
    candidates_funded: int
    estimated_tokens: int  # of the funded part, as is the cost
    estimated_cost_usd: float | None  # None where a price is unknown
    whole_tokens: int  # with no ceiling, as is the cost
    whole_cost_usd: float | None
    automatic_budget: int
    units: tuple[Unit, ...]


async def preview(order: Order, config: Config, model_url: str | None) -> Preview:
    library = load_library(config.class_files)
    home = places.home(config)
    with open_folders(home) as files, tempfile.TemporaryDirectory(prefix="vulnhunt-plan-") as scratch:
        intake = Intake(config, library, home, model_url, files)
        admission = await intake.admit(order, new_run_id(), Path(scratch, "snapshot"), own_user(home))
        outlook = await outlook_of(admission, Path(scratch, "snapshot"), config, library)
    spec, (context, plan, packs) = admission.spec, outlook
    refusal = budget.gate(spec.budget, spec.profile)
    reserves = Reserves()
    if spec.budget is not None and not refusal:
        reserves, _ = budget.first_wave(spec.budget, spec.profile, len(plan.carried))
    funded, candidates, usage = (0, 0, Usage()) if refusal else outlook.estimate(spec.budget, spec.max_cost_microusd)
    whole = outlook.estimate().usage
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
        candidates_assumed=funded + len(plan.carried),
        candidates_funded=candidates,
        estimated_tokens=usage.input_tokens + usage.output_tokens,
        estimated_cost_usd=_dollars(usage),
        whole_tokens=whole.input_tokens + whole.output_tokens,
        whole_cost_usd=_dollars(whole),
        automatic_budget=outlook.automatic_budget,
        units=tuple(sorted((work.unit for work in plan.works), key=lambda unit: unit.coverage_id)),
    )


def _lines(packs: Sequence[Sequence[Work]]) -> int:
    return sum(each.lines for each in Lines(each for pack in packs for work in pack for each in work.ranges).ranges())


def _dollars(usage: Usage) -> float | None:
    return None if usage.unpriced else usage.cost_microusd // 10_000 / 100
