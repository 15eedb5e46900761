"""`vulnhunt ask`."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import anyio
import msgspec
import typer

from actors import Supervisor
from actors.tasks import first_cause
from vulnhunt.agents.guidance import Guidance, guide
from vulnhunt.agents.interface import AgentFailed
from vulnhunt.cli.console import Exit, Json, err, out, print_error, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import is_prose, visible
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import Model
from vulnhunt.models.specs import describe, resolve
from vulnhunt.service import config
from vulnhunt.service.signals import stop_signals, until_next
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

    async def answer(folder: Path) -> Guidance:
        manifest = await take_snapshot(target, folder / "ask", ref=ref, exclude=(folder,))
        source = await open_source(folder / "ask")
        if not source.files:
            raise InputError(f"{target!r} has no file that can be read.")
        names = (identify(target, manifest.source_ref.remote, repo_id), target, os.path.abspath(target))
        known = next(filter(None, map(settings.targets.get, names)), None)
        facts = tuple(known.facts.items()) if known else ()
        async with Supervisor() as supervisor:
            gateway = supervisor.spawn("gateway", Gateway(wait_for_credit=False), capacity=1)
            return await guide(question, source, chosen, gateway, settings.agents, facts, ceiling, _watch)

    async def unless_signalled() -> Guidance:
        """A signal cancels the work instead of ending the process, so that the copy of the source is removed."""
        with anyio.open_signal_receiver(*stop_signals()) as signals, TemporaryDirectory(prefix="vulnhunt-") as folder:
            async with until_next(signals):
                return await answer(Path(folder))
        raise AgentFailed("failed", "cancelled")

    try:
        guidance = anyio.run(unless_signalled)
    except Exception as caught:
        if not isinstance(failure := first_cause(caught), AgentFailed):
            raise
        print_error(f"no answer from {describe(chosen)}: {failure}")
        raise typer.Exit(Exit.INCOMPLETE) from None
    if json:
        print_json({"model": describe(chosen), **msgspec.structs.asdict(guidance)})
    else:
        _print(guidance, chosen)


def _ceiling_microusd(max_cost: float | None, model: Model) -> int | None:
    if max_cost is None:
        return None
    if not 0 < max_cost <= 1_000_000:
        raise InputError("--max-cost is an amount of US dollars above 0 and at most 1,000,000.")
    if model.price is None:
        raise InputError(f"A cost ceiling needs the price of {describe(model)}. Set its `price` in the configuration.")
    return round(max_cost * 1_000_000)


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
