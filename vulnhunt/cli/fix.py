"""`vulnhunt fix`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import anyio
import typer

from vulnhunt.cli import flags
from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Exit, Json, err, out, print_json
from vulnhunt.cli.own_sandbox import working_folder
from vulnhunt.cli.replay import confirmed_in
from vulnhunt.cli.results import check_out, load
from vulnhunt.errors import InputError
from vulnhunt.formats.fixes import FILE, Fixes
from vulnhunt.formats.records import rank_of
from vulnhunt.formats.terms import one_line, visible
from vulnhunt.method.history.moves import cited_files
from vulnhunt.models.interface import Model
from vulnhunt.models.specs import describe
from vulnhunt.reports.foreign import read_earlier
from vulnhunt.reports.wording import cost, count
from vulnhunt.service import config, places
from vulnhunt.service.fixing.folder import Fixer, Order
from vulnhunt.service.fixing.inputs import open_subject
from vulnhunt.service.interface import shared_snapshot
from vulnhunt.service.orders import Terms
from vulnhunt.service.runtime import open_runtime
from vulnhunt.service.signals import stop_signals, until_next

_HEADS = {"patched": "bold green", "not_needed": "bold", "refused": "bold red", "undecided": "bold yellow"}


def command(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run id or a run folder.")],
    folder: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="A new or empty folder for patches and receipts.")
    ],
    fingerprint: Annotated[str | None, typer.Argument(help="Only this finding. A unique prefix will do.")] = None,
    model: Annotated[str | None, typer.Option(metavar="SPEC", help="The model; by default the configured one.")] = None,
    verifier_model: Annotated[str | None, typer.Option(metavar="SPEC", help="The challengers' model.")] = None,
    model_url: Annotated[str | None, typer.Option(metavar="URL", help="The model's address.")] = None,
    budget: Annotated[str | None, typer.Option(metavar="N", help="Agent invocations. Default: 40.")] = None,
    max_cost: Annotated[float | None, typer.Option(metavar="USD", help="Money ceiling, at configured prices.")] = None,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, max=10, help="Most fixers for each finding.")] = 2,
    project: Annotated[str | None, typer.Option(metavar="FILE", help="Names the tests. Default: the run's.")] = None,
    against: Annotated[
        str | None, typer.Option(metavar="TARGET", help="A folder or git URL, instead of the run's own snapshot.")
    ] = None,
    ref: flags.Ref = None,
    toolchain: flags.Toolchain = None,
    json: Json = False,
) -> None:
    """Have a model write a patch for each confirmed finding, and hand over those that pass their trials."""
    found, snapshot = call(load, run, read_earlier)
    findings = [pair for pair in confirmed_in(found, fingerprint) if fingerprint or not pair[1].suppressed]
    findings.sort(key=lambda pair: rank_of(pair[0].level))
    given = {
        "model": model,
        "verifier_model": verifier_model,
        "budget": budget,
        "max_cost": max_cost,
        "project": project,
    }
    asked, settings = flags.order_of(against or found.metadata.target, given), config.load()
    terms = Terms(asked, settings, model_url)
    fixing, challenging = _models(terms, settings, named=verifier_model is not None)
    if not findings:
        raise InputError("The run has no confirmed finding that is still open, so there is nothing to patch.")
    if against is None:
        snapshot = snapshot or call(shared_snapshot, found.metadata.run_id)
    order = Order(
        run=found,
        findings=findings,
        model=fixing,
        verifier_model=challenging,
        budget=terms.budget,
        max_cost=terms.max_cost,
        rounds=rounds,
        toolchain=toolchain,
        out=folder,
    )

    async def work(working: Path) -> Fixes | None:
        await _check_out(folder, (asked.target, found.metadata.target), run)
        await places.refuse_inside(asked.target, places.home().root, "The state folder (VULNHUNT_HOME)")
        fixer = None
        with anyio.open_signal_receiver(*stop_signals()) as signals:
            async with until_next(signals):
                source = against and asked.target
                subject = await open_subject(
                    found.metadata, snapshot, working / "original", against=source, ref=ref, project=asked.project
                )
                subject.refuse_changed(path for record, _ in findings for path in cited_files(record))
                async with open_runtime(settings) as runtime:
                    fixer = Fixer(order, subject, runtime, working / "patched")
                    await fixer.run(lambda text: err.print(visible(text[:300])))
        return fixer.report if fixer else None

    with working_folder() as working:
        report = call(work, working)
    if report is None:
        raise typer.Exit(Exit.INCOMPLETE)
    print_json(report) if json else _print(report, folder)
    results = {each.result for each in report.fixes}
    raise typer.Exit(Exit.INCOMPLETE if "undecided" in results else Exit.FOUND if "refused" in results else Exit.OK)


def _models(terms: Terms, settings: config.Config, *, named: bool) -> tuple[Model, Model]:
    """A configuration may have the analyst verify audits. Then the fixer's model challenges."""
    if terms.model is None or (named and terms.verifier_model is None):
        raise InputError(
            "fix needs a model: the built-in analyst can neither write a patch nor challenge one. Give --model, such "
            "as --model anthropic:MODEL, or set `model` in the configuration."
        )
    models = terms.model, terms.verifier_model or terms.model
    for each in models:
        if settings.fleet.daily_cost is not None and each.price is None:
            raise InputError(
                f"The daily ceiling needs the price of {describe(each)}. Set its `price` in the configuration."
            )
    return models


async def _check_out(folder: Path, targets: tuple[str, ...], run: str) -> None:
    for target in targets:
        await check_out(target, folder)
    for finished in filter(os.path.isdir, (str(places.home().runs), run)):
        if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(finished)):
            raise InputError(f"--out {folder} is in a run folder, which must stay as it is. Choose another place.")


def _print(report: Fixes, folder: Path) -> None:
    for result, style in _HEADS.items():
        if group := [each for each in report.fixes if each.result == result]:
            out.print(f"\n{result.replace('_', ' ')}: {len(group):,}", style=style)
        for each in group:
            out.print(one_line(f"{each.severity}: {each.title[:100]} ({each.file}:{each.line}) {each.fingerprint}"))
            lines = [each.reason if each.patch else each.reason.partition("\n")[0]]
            if each.patch:
                last = each.attempts[-1]
                held = f"the hostile input and {count(last.attacks_held, 'new attack')}"
                kept = f"the benign input and {count(last.uses_kept, 'ordinary use')}"
                lines += [f"It stops {held}, and keeps {kept}.{' The tests pass.' * bool(report.tests)}"]
                lines += [f"The challenger says: {last.assessment}", *each.caveats]
            for line in lines:
                out.print(f"    {one_line(line)[:600]}")
            if each.patch:
                out.print(f"    git apply {visible(shlex.quote(str(folder.absolute() / each.patch)))}", style="cyan")
    tokens = report.usage.input_tokens + report.usage.output_tokens
    out.print(f"\nSpent: {count(report.agents_spent, 'agent')}, {tokens:,} tokens, {cost(report.usage)}")
    out.print(f"Receipts: {visible(str(folder / FILE))}")
    if any(each.patch for each in report.fixes):
        out.print("Each patch was tried alone. Trials are no proof, so read a patch before you apply it.", style="dim")
