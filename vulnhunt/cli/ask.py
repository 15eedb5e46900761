"""`vulnhunt ask`."""

import os
import signal
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import anyio
import msgspec
import typer

from actors import Supervisor
from vulnhunt.agents.guidance import Guidance, guide
from vulnhunt.agents.interface import AgentFailed
from vulnhunt.cli.console import Exit, Json, err, out, print_error, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import is_prose, visible
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import Model
from vulnhunt.models.specs import describe, resolve
from vulnhunt.service import config
from vulnhunt.source.identity import identify
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

_QUESTION_CHARS_MAX = 20_000


def command(
    target: Annotated[str, typer.Argument(help="A folder or a git URL.")],
    question: Annotated[str, typer.Argument(help="One question about it, in quotes.")],
    model: Annotated[str | None, typer.Option(metavar="SPEC", help="The model; by default the configured one.")] = None,
    model_url: Annotated[str | None, typer.Option(metavar="URL", help="The model's address.")] = None,
    ref: Annotated[str | None, typer.Option("--ref", metavar="REF", help="A commit, branch or tag to read.")] = None,
    repo_id: Annotated[str | None, typer.Option(metavar="NAME", help="Whose operator facts apply.")] = None,
    max_cost: Annotated[float | None, typer.Option(metavar="USD", help="Never spend more than this.")] = None,
    json: Json = False,
) -> None:
    """Answer one question about a target from its source. Runs nothing, writes nothing, and is not an audit."""
    if not is_prose(question) or len(question) > _QUESTION_CHARS_MAX:
        raise InputError(f"The question must be text of 1 to {_QUESTION_CHARS_MAX:,} characters.")
    settings = config.load()
    chosen = resolve(model or settings.default_model, settings.models, model_url)
    if chosen is None:
        raise InputError(
            "ask needs a model: the built-in analyst cannot answer questions. Give --model, such as "
            "--model anthropic:MODEL, or set `model` in the configuration. `vulnhunt audit` works without one."
        )
    ceiling = _ceiling_microusd(settings.max_cost if max_cost is None else max_cost, chosen)

    async def answer(folder: Path) -> Guidance | AgentFailed:
        manifest = await take_snapshot(target, folder / "ask", ref=ref, exclude=(folder,))
        source = await open_source(folder / "ask")
        if not source.files:
            raise InputError(f"{target!r} has no file that can be read.")
        names = (identify(target, manifest.source_ref.remote, repo_id), target, os.path.abspath(target))
        known = next(filter(None, map(settings.targets.get, names)), None)
        facts = tuple(known.facts.items()) if known else ()
        async with Supervisor() as supervisor:
            gateway = supervisor.spawn("gateway", Gateway(wait_for_credit=False), capacity=1)
            try:
                return await guide(
                    question,
                    source,
                    chosen,
                    gateway,
                    settings.agents,
                    facts=facts,
                    ceiling_microusd=ceiling,
                    watch=_watch,
                )
            except AgentFailed as failure:
                return failure

    with tempfile.TemporaryDirectory(prefix="vulnhunt-") as folder:
        outcome = anyio.run(_until_signalled, answer, Path(folder))
    if isinstance(outcome, AgentFailed):
        print_error(f"no answer from {describe(chosen)}: {outcome}")
        raise typer.Exit(Exit.INCOMPLETE)
    if json:
        print_json({"model": describe(chosen), **msgspec.structs.asdict(outcome)})
    else:
        _print(outcome, chosen)


def _ceiling_microusd(max_cost: float | None, model: Model) -> int | None:
    if max_cost is None:
        return None
    if not 0 < max_cost <= 1_000_000:
        raise InputError("--max-cost is an amount of US dollars above 0 and at most 1,000,000.")
    if model.price is None:
        raise InputError(f"A cost ceiling needs the price of {describe(model)}. Set its `price` in the configuration.")
    return round(max_cost * 1_000_000)


async def _until_signalled(
    work: Callable[[Path], Awaitable[Guidance | AgentFailed]], folder: Path
) -> Guidance | AgentFailed:
    """A signal cancels the work instead of ending the process, so that the copy of the source is removed."""
    outcome: Guidance | AgentFailed = AgentFailed("failed", "cancelled")
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        async with anyio.create_task_group() as tasks:

            async def stop() -> None:
                await anext(signals)
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop)
            outcome = await work(folder)
            tasks.cancel_scope.cancel()
    return outcome


def _watch(call: str) -> None:
    err.print(visible(call[:150]), style="dim")


def _print(guidance: Guidance, model: Model) -> None:
    out.print("\n".join(visible(line.expandtabs(4)) for line in guidance.answer.strip().splitlines()))
    for each in guidance.citations:
        out.print(f"\n{visible(each.file)}:{each.line}", style="bold", end="")
        out.print(f"  {visible(each.description)}\n    {visible(each.code.expandtabs(4))}")
    if guidance.not_checked:
        out.print("\nNot checked:", style="bold")
        out.print("\n".join(f"- {visible(each)}" for each in guidance.not_checked))
    usage = guidance.usage
    spent = f"{'about ' * usage.estimated}{usage.input_tokens + usage.output_tokens:,} tokens"
    spent += "" if usage.unpriced else f", ${usage.cost_microusd / 1e6:.2f}"
    out.print(
        f"\nGuidance, not an audit: nothing was run or independently checked. {visible(describe(model))} saw lines of "
        f"{guidance.files_read:,} of {guidance.files:,} files ({spent}).",
        style="dim",
    )
