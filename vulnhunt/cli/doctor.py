"""`vulnhunt doctor`."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import anyio
import typer
from msgspec import Struct

from actors import ActorError, Address, Supervisor, TimedOut
from actors.tasks import for_each
from sandbox.broker import Broker
from sandbox.interface import Check, SandboxError
from sandbox.settings import Settings
from vulnhunt.agents.interface import ToolError
from vulnhunt.agents.library import load_library
from vulnhunt.agents.limits import fitted
from vulnhunt.agents.loop import tool_trial
from vulnhunt.agents.toolset import SUBMIT, decode
from vulnhunt.cli.console import Exit, Json, err, out, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.run import BUILTIN
from vulnhunt.formats.terms import visible
from vulnhunt.method.contract.submissions import Validation
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import PING, Complete, Failure, GatewayMessage, Model, Prompt, Reply
from vulnhunt.models.specs import describe, resolve
from vulnhunt.models.wire import arguments_object
from vulnhunt.service import config, places
from vulnhunt.store.checkup import check_database
from vulnhunt.store.interface import StoreError

_FREE_BYTES_MIN = 100 << 20
_FREE_BYTES_LOW = 1 << 30
_SANDBOX_TIMEOUT_S = 300
_STYLES = {"ok": "green", "warning": "yellow", "failed": "red"}


class Diagnosis(Struct, frozen=True):
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def command(
    model: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="Try this model too, besides those configured. Repeatable.")
    ] = None,
    model_url: Annotated[str | None, typer.Option(metavar="URL", help="The address of each --model.")] = None,
    sandbox: Annotated[bool, typer.Option(help="Try the sandbox's controls.")] = True,
    timeout: Annotated[float, typer.Option(min=0.01, metavar="SECONDS", help="How long to wait for a model.")] = 120,
    json: Json = False,
) -> None:
    """Check the configuration, models, sandbox, database and disk. Each model gets two requests, with no source."""
    configuration, loaded, models = _configuration()
    models = _with(models, model or (), loaded, model_url)
    if model_url and not set(model or ()) - {BUILTIN}:
        raise InputError("--model-url needs a model to try there. Add --model, such as --model compatible:MODEL.")
    with err.status("Checking"):
        checks = [configuration, *anyio.run(_try_all, models, loaded.sandbox if sandbox else None, timeout)]
    checks += [_database(loaded), _disk(places.home().root)]
    failed = sum(check.status == "failed" for check in checks)
    if json:
        print_json({"ok": not failed, "checks": checks})
    else:
        for check in checks:
            out.print(f"{check.status:<8}", style=_STYLES[check.status], end="")
            out.print(visible(f"{check.name}: {check.detail}"))
        out.print(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNo check failed.")
    raise typer.Exit(Exit.FOUND if failed else Exit.OK)


def _configuration() -> tuple[Diagnosis, config.Config, dict[str, Model]]:
    """Also the models that it names, as tables or as its defaults."""
    try:
        loaded = config.load()
        load_library(loaded.class_files)
        models = _with(loaded.models, (loaded.default_model, loaded.verifier_model or BUILTIN), loaded, None)
    except InputError as error:
        detail = f"{' '.join(str(error).split())} (The other checks use the defaults.)"
        return Diagnosis("configuration", "failed", visible(detail)), config.Config(), {}
    detail = f"{config.path() or 'no file, so the defaults apply'}; the default model is {loaded.default_model}"
    return Diagnosis("configuration", "ok", visible(detail)), loaded, models


def _with(models: dict[str, Model], specs: Iterable[str], loaded: config.Config, url: str | None) -> dict[str, Model]:
    models = dict(models)
    for spec in specs:
        if (found := resolve(spec, loaded.models, url)) and found not in models.values():
            models[f"{spec} at {url}" if spec in models else spec] = found
    return models


async def _try_all(models: dict[str, Model], settings: Settings | None, timeout_s: float) -> list[Diagnosis]:
    async with Supervisor() as supervisor:
        gateway = supervisor.spawn("gateway", Gateway(wait_for_credit=False), capacity=16)
        checks = [partial(_try_model, gateway, name, model, timeout_s) for name, model in models.items()]
        checks += [partial(_try_sandbox, supervisor, settings)] if settings else []
        return await for_each(checks, lambda check: check(), at_once=len(checks))


async def _try_model(gateway: Address[GatewayMessage], name: str, model: Model, timeout_s: float) -> Diagnosis:
    """Unlike preflight, this asks with an audit's own output limit, and wants a tool call back."""
    name = f"model {name}" if name.startswith(describe(model)) else f"model {name} ({describe(model)})"
    started = anyio.current_time()
    if isinstance(reply := await _ask(gateway, model, PING, timeout_s), str):
        return Diagnosis(name, "failed", reply)
    found = _judge(name, reply, anyio.current_time() - started)
    if found.status == "failed":
        return found
    if isinstance(reply := await _ask(gateway, model, tool_trial(), timeout_s), str):
        return Diagnosis(name, "failed", f"it answers a simple request, but not one with an audit's tools: {reply}")
    if (call := next((each for each in reply.turn.calls if each.name == SUBMIT), None)) is None:
        return Diagnosis(name, "warning", f"{found.detail.rstrip('.')}. Given an audit's tools, it did not submit.")
    try:
        decode(call, Validation)
    except ToolError as error:
        advice = "The server may not show it the whole schema, or the model may be too weak."
        return Diagnosis(name, "failed", f"it could not fill in an audit's `submit` tool. {error}. {advice}")
    return found


async def _ask(gateway: Address[GatewayMessage], model: Model, prompt: Prompt, timeout_s: float) -> Reply | str:
    """The reply, or why there is none."""
    try:
        outcome = await gateway.ask(Complete(model=fitted(model), prompt=prompt, group="doctor"), timeout_s=timeout_s)
    except TimedOut:
        return f"no answer within {timeout_s:g} s. If it is only slow, raise --timeout."
    if isinstance(outcome, Failure):
        return f"it refused: {outcome.detail}" if outcome.kind == "refused" else outcome.detail
    return outcome


def _judge(name: str, reply: Reply, took_s: float) -> Diagnosis:
    turn, usage = reply.turn, reply.usage
    if not any(call.name == "ping" and arguments_object(call) for call in turn.calls):
        said = f"{turn.calls[0].name} {turn.calls[0].arguments}" if turn.calls else turn.text
        advice = "An audit needs tool calls: check that the model and the server's chat template support them."
        return Diagnosis(name, "failed", f"it did not call the tool as asked, but said {said[:120]!r}. {advice}")
    detail = f"called a tool in {took_s:.1f} s; {usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
    if usage.unpriced:
        detail += "; it has no price, so --max-cost cannot be used with it"
    else:
        detail += f", ${usage.cost_microusd / 1e6:.6f}"
    if usage.estimated:
        return Diagnosis(name, "warning", f"{detail}. The server reports no usage, so tokens are estimates.")
    return Diagnosis(name, "ok", detail)


async def _try_sandbox(supervisor: Supervisor, settings: Settings) -> Diagnosis:
    consequence = "Audits will be source-only, and can confirm nothing."
    broker = Broker(places.home().sandbox, settings, owner=secrets.token_hex(8))
    try:
        controls = await supervisor.spawn("broker", broker, capacity=1).ask(Check(), timeout_s=_SANDBOX_TIMEOUT_S)
    except (SandboxError, ActorError) as error:
        return Diagnosis("sandbox", "failed", f"{str(error).rstrip('.')}. {consequence}")
    if lacking := [f"{control.name} ({control.evidence})" for control in controls if not control.enforced]:
        return Diagnosis("sandbox", "failed", f"not enforced: {'; '.join(lacking)}. {consequence}")
    return Diagnosis("sandbox", "ok", f"all {len(controls)} controls are enforced by {broker.engine_name}")


def _database(loaded: config.Config) -> Diagnosis:
    try:
        detail, warnings = check_database(places.home(loaded))
    except (InputError, StoreError) as error:
        return Diagnosis("database", "failed", visible(str(error)))
    except OSError as error:
        return Diagnosis("database", "failed", visible(f"cannot read {error.filename}: {error.strerror}."))
    if warnings:
        return Diagnosis("database", "warning", visible(f"{detail}. {' '.join(warnings)}"))
    return Diagnosis("database", "ok", visible(detail))


def _disk(home: Path) -> Diagnosis:
    advice = "Set VULNHUNT_HOME to use another folder."
    try:
        nearest = next(folder for folder in (home, *home.parents) if os.path.lexists(folder))
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"x")
        free_bytes = shutil.disk_usage(nearest).free
    except OSError as error:
        return Diagnosis("disk", "failed", visible(f"cannot write to {home}: {error.strerror}. {advice}"))
    detail = visible(f"{free_bytes / (1 << 30):,.1f} GiB free for {home}")
    if free_bytes >= _FREE_BYTES_LOW:
        return Diagnosis("disk", "ok", detail)
    status: Literal["warning", "failed"] = "warning" if free_bytes >= _FREE_BYTES_MIN else "failed"
    return Diagnosis("disk", status, f"{detail}, and each audit keeps a copy of its target. {advice}")
