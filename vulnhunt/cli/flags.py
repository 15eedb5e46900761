"""The flags that `audit` and `plan` share."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace
from typer import Option

from vulnhunt.cli.targets import Listed, read_targets
from vulnhunt.errors import InputError
from vulnhunt.formats.run import Profile
from vulnhunt.service.orders import Order
from vulnhunt.source.urls import is_git_url

Command = TypeVar("Command", bound=Callable[..., None])

_limit = partial(Option, rich_help_panel="Limits")
_what = partial(Option, rich_help_panel="What to audit")
_who = partial(Option, rich_help_panel="Who audits")

_PROFILE_HELP = "Breadth and redundancy; the evidence bar is the same. Default: standard."
_MODEL_HELP = "builtin (default), anthropic:MODEL, openai:MODEL, compatible:MODEL or a configured name."

TargetsFile: TypeAlias = Annotated[
    Path | None, Option(metavar="FILE", help="More targets, one on each line; - is standard input.")
]
Ref: TypeAlias = Annotated[str | None, _what("--ref", metavar="REF", help="This branch, tag or commit.")]
RepoId: TypeAlias = Annotated[str | None, _what(metavar="NAME", help="Identity by which earlier runs are found.")]
Toolchain: TypeAlias = Annotated[
    str | None, _who(metavar="NAME", help="The sandbox's toolchain, or an image on the engine.")
]


class _OrderFlags(NamedTuple):
    profile: Annotated[Profile | None, _limit(help=_PROFILE_HELP)] = None
    budget: Annotated[str | None, _limit(metavar="N|auto", help="Agent invocations. Default with a model: 40.")] = None
    max_cost: Annotated[float | None, _limit(metavar="USD", help="Money ceiling, at configured prices.")] = None
    waves: Annotated[int | None, _limit(metavar="N", help="Most waves of hunting. Default: 5.")] = None
    scope: Annotated[list[str] | None, _what(metavar="PATH", help="Only this file or folder. Repeatable.")] = None
    exclude: Annotated[list[str] | None, _what(metavar="GLOB", help="Leave these paths out. Repeatable.")] = None
    project: Annotated[str | None, _what(metavar="FILE", help="A project file: exclusions and facts.")] = None
    confirmed_only: Annotated[bool, _what("--confirmed-only", help="Under --fail-on SEVERITY, let leads pass.")] = False
    domain: Annotated[str | None, _what(metavar="NAME", help="Only this domain of attack classes.")] = None
    diff: Annotated[str | None, _what(metavar="BASE[..HEAD]", help="Only changed code and what reaches it.")] = None
    ref: Ref = None
    leads: Annotated[list[str] | None, _what(metavar="FILE.sarif", help="Another scanner's alerts, to go first.")] = (
        None
    )
    prior: Annotated[list[str] | None, _what(metavar="RUN_DIR", help="An earlier run from elsewhere to add to.")] = None
    skip_unchanged: Annotated[bool, _what("--skip-unchanged", help="Start no run if the last one stands.")] = False
    repo_id: RepoId = None
    model: Annotated[str | None, _who(metavar="SPEC", help=_MODEL_HELP)] = None
    verifier_model: Annotated[str | None, _who(metavar="SPEC", help="The verifiers' model. Default: --model.")] = None
    model_url: Annotated[str | None, _who(metavar="URL", help="The model's address. Implies --local.")] = None
    toolchain: Toolchain = None
    no_sandbox: Annotated[bool, _who("--no-sandbox", help="Run no target code; nothing can be confirmed.")] = False


def with_order_flags(command: Command) -> Command:
    """Typer is shown these flags after the command's first parameter, and passes them to its `**flags`."""
    first, *others, _ = inspect.signature(command).parameters.values()
    shared = inspect.signature(_OrderFlags).parameters.values()
    command.__signature__ = inspect.Signature([first, *shared, *others])  # type: ignore[attr-defined]
    return command


def order_of(target: str, flags: Mapping[str, Any]) -> Order:
    """Paths are made absolute, since a daemon has another working folder."""
    given = {name: flags[name] for name in Order.__struct_fields__ if flags.get(name) is not None}
    given["target"] = target if is_git_url(target) or not target else os.path.abspath(target)
    given |= {name: [os.path.abspath(each) for each in given[name]] for name in ("leads", "prior") if name in given}
    if (project := given.get("project")) and not is_git_url(target) and os.path.lexists(project):
        given["project"] = os.path.abspath(project)  # any other name is looked for in the target
    if given.get("budget", "auto") != "auto":
        try:
            given["budget"] = int(given["budget"])
        except ValueError:
            raise InputError(
                f"Bad value for --budget: {given['budget'][:50]!r} is not a whole number or `auto`."
            ) from None
    try:
        return msgspec.convert(given, Order)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).rstrip("`").rpartition(" - at `$.")
        flag = "TARGET" if field == "target" else f"--{field.partition('[')[0].replace('_', '-')}"
        raise InputError(f"Bad value for {flag}: {problem}.") from None


def orders_of(targets: Sequence[str], file: Path | None, given: Mapping[str, Any], keep_going: bool) -> list[Order]:
    """A target that is named twice is audited once."""
    named = [Listed(each) for each in targets] + (read_targets(file) if file else [])
    if not named:
        raise InputError("Name a folder or git URL to audit, or a list of them with --targets-file.")
    for target, where, _ in named:
        if where and not keep_going and not is_git_url(target) and not os.path.isdir(target):
            raise InputError(f"{where}: {target!r} is not a folder that you can read, nor a git URL.")
    orders = ((order_of(each.target, given), each.project) for each in named)
    return list(dict.fromkeys(replace(order, project=project or order.project) for order, project in orders))
