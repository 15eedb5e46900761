"""The first plan of a run: its ledger, what it carries from earlier runs, and whether its budget fits."""

from collections import Counter
from collections.abc import Sequence

from vulnhunt.agents.interface import Agent
from vulnhunt.audit.context import Context, text_of
from vulnhunt.audit.offloading import Offload
from vulnhunt.formats.run import BUILTIN, Reason, Unexamined
from vulnhunt.method.grouping import grouped
from vulnhunt.method.history import carry_over, diffs, reuse
from vulnhunt.method.planning import alerts, packing, reconnaissance
from vulnhunt.method.planning.planner import AUDITED
from vulnhunt.method.state import budget, ledger
from vulnhunt.method.state.events import Planned
from vulnhunt.method.state.rows import View, Work
from vulnhunt.method.target.lines import is_under
from vulnhunt.source import version
from vulnhunt.source.skipped import may_be_application


def packs(context: Context, hunter: Agent, works: Sequence[Work]) -> list[tuple[Work, ...]]:
    planned = (work for work in works if work.unit.status == "planned")
    return packing.pack(planned, context.source.files, hunter.capacity.units, hunter.capacity.source_bytes)


async def declined(context: Context, hunter: Agent, works: Sequence[Work]) -> dict[str, str]:
    return await hunter.declines(
        context.source, [packing.brief(work) for work in works if work.unit.status == "planned"]
    )


async def draw_up(
    context: Context,
    hunter: Agent,
    offload: Offload,
    view: View | None = None,
    refusal: Reason | None = None,
) -> Planned:
    """With no `view`, this is the plan that the survey alone gives."""
    spec, history, planner = context.admission.spec, context.admission.history, context.planner
    tickets, reused = (view.with_reused, view.progress.reused) if view else ((), ())
    works = await offload(planner.first_ledger, [ticket.recon for ticket in tickets if ticket.recon])
    works = list(carry_over.with_history(works, history, spec))
    text = await text_of(context.source, carry_over.files_cited(history, planner.target))
    carrier = await offload(carry_over.Carrier, history, planner, text, context.masker, works)
    works, carried = list(alerts.prioritise(carrier.works, spec.alerts)), carrier.candidates
    gaps, unexplored = reconnaissance.shortfall(tickets, planner, refusal) if view else ([], [])
    works += unexplored
    skipped = _skipped(context)
    if spec.diff and (paths := [path for each in skipped for path in each.paths]):
        gaps.append(budget.Stop("nothing_examined", f"Changed source could not be read: {diffs.named(paths)}."))
    failed = {path: why for path, why in (await hunter.failed_on(context.source)).items() if path in planner.wanted}
    if failed:
        said = f"The built-in analyst failed on {diffs.named(failed)}: {failed[min(failed)]}."
        gaps.append(budget.Stop("agent_failures", f"{said} If it fails again, --exclude leaves a file out."))
    reasons = await declined(context, hunter, works)
    works = [
        ledger.defer(work, "no_rules", reasons[work.unit.coverage_id]) if work.unit.coverage_id in reasons else work
        for work in works
    ]
    assignments = packs(context, hunter, works)
    spared = sum(ticket.subject[0] != "focus" for ticket in reused)
    checking = budget.critics(spec.profile) + len(carried) * budget.verifiers(spec.profile)
    return Planned(
        works=tuple(works),
        carried=tuple(carried),
        architecture=reconnaissance.architecture(tickets, reused),
        agents_planned=budget.RECON_AGENTS - spared + len(assignments) + checking,
        recalled=tuple(carrier.recalled),
        rules=version.AT_START if BUILTIN in (spec.model, spec.verifier_model) else "",
        notices=(*reuse.notices(reused), *_unparsed(context), *_overrun(context, assignments, len(carried), spared)),
        gaps=tuple(gaps),
        skipped=skipped,
        failed=tuple(failed),
    )


def _skipped(context: Context) -> tuple[Unexamined, ...]:
    """Application code in scope that no agent can read. A --diff run answers for the change alone."""
    files, diff = context.source.manifest.files, context.source.manifest.diff
    lost = [file for file in files if may_be_application(file) and file.path in context.planner.wanted]
    if diff is not None:
        lost = [file for file in lost if any(is_under(path, file.path.rstrip("/")) for path in diff.skipped)]
    by_reason = grouped((file.skipped, file.path) for file in lost)
    return tuple(Unexamined(tuple(paths), f"Skipped: {why}.") for why, paths in by_reason.items())


def _unparsed(context: Context) -> list[str]:
    files = context.planner.target.files
    paths = [path for path, _ in context.source.survey.unparsed if path in files and files[path].purpose in AUDITED]
    named = diffs.named(paths)
    return [f"The survey could not parse all of {named}, so it may have missed entry points there."] if paths else []


def _overrun(context: Context, assignments: Sequence[Sequence[Work]], carried: int, spared: int) -> list[str]:
    spec = context.admission.spec
    if spec.budget is None:
        return []
    if len(assignments) <= (affordable := budget.first_wave(spec.budget + spared, spec.profile, carried)[1]):
        return []
    hunters: Counter[str] = Counter()
    for assignment in assignments:
        paths = {path for work in assignment for path in work.unit.starting_paths}
        hunters.update({"/".join(path.split("/")[:depth]) for path in paths for depth in range(1, path.count("/") + 2)})
    fitting = [
        path for path, count in sorted(hunters.items(), key=lambda each: (-each[1], each[0])) if count <= affordable
    ]
    advice = [f"raise it with --budget {budget.least_budget(len(assignments), spec.profile, carried) - spared}"]
    advice += [f"narrow the run, as with --scope {fitting[0]}"] if fitting else []
    advice += ["leave out --profile deep"] if spec.profile == "deep" else []
    after = f", once {carried} earlier results are verified again" if carried else ""
    return [
        f"The plan needs {len(assignments)} hunters, and the budget of {spec.budget} leaves room for {affordable}"
        f"{after}. The most exposed units go first. To fit, {', or '.join(advice)}."
    ]
