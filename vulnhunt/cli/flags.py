"""The flags that `audit` and `plan` share."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from typer import Option

from vulnhunt.errors import InputError
from vulnhunt.service.orders import Order
from vulnhunt.source.urls import is_git_url

_WHAT, _WHO, _LIMITS = "What to audit", "Who audits", "Limits"

Profile: TypeAlias = Annotated[
    Literal["quick", "standard", "deep"] | None,
    Option(help="Breadth and redundancy; the evidence bar is the same. Default: standard.", rich_help_panel=_LIMITS),
]
Budget: TypeAlias = Annotated[
    int | None, Option(metavar="N", help="Agent invocations. Default with a model: 40.", rich_help_panel=_LIMITS)
]
MaxCost: TypeAlias = Annotated[
    float | None, Option(metavar="USD", help="Money ceiling, at configured prices.", rich_help_panel=_LIMITS)
]
Waves: TypeAlias = Annotated[
    int | None, Option(metavar="N", help="Most waves of hunting. Default: 5.", rich_help_panel=_LIMITS)
]
Scope: TypeAlias = Annotated[
    list[str] | None, Option(metavar="PATH", help="Only this file or folder. Repeatable.", rich_help_panel=_WHAT)
]
Domain: TypeAlias = Annotated[
    str | None, Option(metavar="NAME", help="Only this domain of attack classes.", rich_help_panel=_WHAT)
]
Diff: TypeAlias = Annotated[
    str | None, Option(metavar="BASE[..HEAD]", help="Only changed code and what reaches it.", rich_help_panel=_WHAT)
]
Ref: TypeAlias = Annotated[
    str | None, Option("--ref", metavar="REF", help="This branch, tag or commit.", rich_help_panel=_WHAT)
]
Leads: TypeAlias = Annotated[
    list[str] | None, Option(metavar="FILE.sarif", help="Another scanner's alerts, to go first.", rich_help_panel=_WHAT)
]
Prior: TypeAlias = Annotated[
    list[str] | None, Option(metavar="RUN_DIR", help="An earlier run from elsewhere to add to.", rich_help_panel=_WHAT)
]
RepoId: TypeAlias = Annotated[
    str | None, Option(metavar="NAME", help="Identity by which earlier runs are found.", rich_help_panel=_WHAT)
]
Model: TypeAlias = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="builtin (default), anthropic:MODEL, openai:MODEL, compatible:MODEL or a configured name.",
        rich_help_panel=_WHO,
    ),
]
VerifierModel: TypeAlias = Annotated[
    str | None, Option(metavar="SPEC", help="The verifiers' model. Default: --model.", rich_help_panel=_WHO)
]
ModelUrl: TypeAlias = Annotated[
    str | None, Option(metavar="URL", help="The model's address. Implies --local.", rich_help_panel=_WHO)
]
Toolchain: TypeAlias = Annotated[
    str | None, Option(metavar="NAME", help="The sandbox's toolchain, or an image on the engine.", rich_help_panel=_WHO)
]
NoSandbox: TypeAlias = Annotated[
    bool, Option("--no-sandbox", help="Run no target code; nothing can be confirmed.", rich_help_panel=_WHO)
]


def order_of(target: str, flags: Mapping[str, Any]) -> Order:
    """From a command's parameters. Paths are made absolute, since a daemon has another working folder."""
    given = {name: flags[name] for name in Order.__struct_fields__ if flags.get(name) is not None}
    given["target"] = target if is_git_url(target) or not target else os.path.abspath(target)
    given |= {name: [os.path.abspath(each) for each in given[name]] for name in ("leads", "prior") if name in given}
    try:
        return msgspec.convert(given, Order)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).rstrip("`").rpartition(" - at `$.")
        flag = "TARGET" if field == "target" else f"--{field.partition('[')[0].replace('_', '-')}"
        raise InputError(f"Bad value for {flag}: {problem}.") from None
