"""`vulnhunt audit`."""

import os
import shutil
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import anyio
import typer
from msgspec.structs import replace

from vulnhunt.audit.messages import Admission, Status
from vulnhunt.cli import flags
from vulnhunt.cli.console import Exit, Json, err, out, print_error, print_json
from vulnhunt.cli.outcome import Threshold, exit_code, failing
from vulnhunt.cli.progress import Progress, showing_progress
from vulnhunt.cli.summary import print_summary
from vulnhunt.errors import InputError
from vulnhunt.reports.reading import read_run
from vulnhunt.service import config
from vulnhunt.service.intake import refuse_inside
from vulnhunt.service.orders import Order
from vulnhunt.service.runtime import Runtime, open_runtime, own_user


def command(
    context: typer.Context,
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="Folders or git URLs.")],
    profile: flags.Profile = None,
    budget: flags.Budget = None,
    max_cost: flags.MaxCost = None,
    waves: flags.Waves = None,
    scope: flags.Scope = None,
    domain: flags.Domain = None,
    diff: flags.Diff = None,
    ref: flags.Ref = None,
    leads: flags.Leads = None,
    prior: flags.Prior = None,
    repo_id: flags.RepoId = None,
    model: flags.Model = None,
    verifier_model: flags.VerifierModel = None,
    model_url: flags.ModelUrl = None,
    toolchain: flags.Toolchain = None,
    no_sandbox: flags.NoSandbox = False,
    out_dir: Annotated[Path | None, typer.Option("--out", metavar="DIR", help="A new or empty run folder.")] = None,
    fail_on: Annotated[
        Threshold | None, typer.Option(help="Exit 1 on a confirmed finding this severe; `lead` on any finding or lead.")
    ] = None,
    local: Annotated[bool, typer.Option("--local", help="Run in this process, even if a daemon answers.")] = False,
    json: Json = False,
) -> None:
    """Audit repositories, and write a run folder for each."""
    orders = [
        flags.order_of(each, {**context.params, "needs_sandbox": fail_on not in (None, "lead")}) for each in targets
    ]
    if len(orders) > 1 and (out_dir or repo_id):
        raise InputError(f"{'--out' if out_dir else '--repo-id'} is for a single target.")
    statuses = anyio.run(_audit, orders, model_url, out_dir)
    runs = [read_run(Path(status.output_dir)) for status in statuses]
    if json:
        print_json(statuses)
    for status, run in zip(statuses, runs, strict=True):
        print_summary(run, Path(status.output_dir), err if json else out)
    code = exit_code(runs, fail_on)
    if code == Exit.FOUND:
        err.print(f"\n--fail-on {fail_on} is met by {sum(len(failing(run, fail_on)) for run in runs)} of the results.")
    elif code == Exit.SANDBOX:
        print_error(f"The sandbox did not work throughout, so --fail-on {fail_on} cannot be judged.")
    raise typer.Exit(code)


async def _audit(orders: Sequence[Order], model_url: str | None, out_dir: Path | None) -> list[Status]:
    if out_dir is not None:
        await _check_out(orders[0].target, out_dir)
    async with open_runtime(config.load(), model_url=model_url) as runtime:
        with showing_progress(many=len(orders) > 1) as progress:
            admissions = await _prepare(runtime, orders)
            with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
                statuses = [await runtime.accept(admission) for admission in admissions]
                for admission, status in zip(admissions, statuses, strict=True):
                    for notice in admission.metadata.notices:
                        progress.say(status, notice)
                if out_dir is not None:
                    _copy(Path(statuses[0].output_dir), out_dir)

                async def cancel_on_signal() -> None:
                    async for _ in signals:
                        progress.say(None, "Cancelling. The report will say what was done.")
                        for status in statuses:
                            await runtime.cancel(status.run_id)

                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(cancel_on_signal)
                    await _wait(runtime, statuses, progress)
                    tasks.cancel_scope.cancel()
    if out_dir is not None:
        _copy(Path(statuses[0].output_dir), out_dir)
        return [replace(statuses[0], output_dir=str(out_dir.absolute()))]
    return statuses


async def _prepare(runtime: Runtime, orders: Sequence[Order]) -> list[Admission]:
    """All or none, so that bad input starts nothing."""
    admissions: list[Admission] = []
    try:
        for order in orders:
            admissions.append(await runtime.prepare(order, own_user()))
    except BaseException:
        for admission in admissions:
            await runtime.discard(admission)
        raise
    return admissions


async def _wait(runtime: Runtime, statuses: list[Status], progress: Progress) -> None:
    async def follow(index: int) -> None:
        async for news in runtime.follow(statuses[index].run_id):
            progress.say(statuses[index], news.text)
        statuses[index] = await runtime.status(statuses[index].run_id)

    async def refresh() -> None:
        while err.is_terminal:
            progress.show([await runtime.status(each.run_id) for each in statuses])
            await anyio.sleep(0.25 + len(statuses) / 100)

    async with anyio.create_task_group() as display:
        display.start_soon(refresh)
        async with anyio.create_task_group() as followers:
            for index in range(len(statuses)):
                followers.start_soon(follow, index)
        display.cancel_scope.cancel()


async def _check_out(target: str, folder: Path) -> None:
    await refuse_inside(target, folder, "--out")
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK | os.R_OK):
        raise InputError(f"Cannot write --out {folder}: {existing} is not a folder that you may write to.")
    if existing == folder.absolute() and any(existing.iterdir()):
        raise InputError(f"--out {folder} is not empty. Name a new or empty folder.")


def _copy(folder: Path, out_dir: Path) -> None:
    try:
        shutil.copytree(folder, out_dir, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*.part"))
    except OSError as error:
        raise InputError(f"Cannot write --out {out_dir}: {error}. The run's files are in {folder}.") from None
