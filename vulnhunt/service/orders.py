"""What a user asks for, and how it is read against the configuration."""

import hashlib
import os
import posixpath
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct, to_builtins
from msgspec.structs import replace

from vulnhunt.errors import InputError, suggestion
from vulnhunt.formats.project import EXCLUSIONS_MAX
from vulnhunt.formats.run import BUILTIN, Profile
from vulnhunt.method.state.budget import DEFAULT_BUDGET
from vulnhunt.method.target.classes import Library
from vulnhunt.method.target.lines import is_under
from vulnhunt.method.target.survey import Manifest
from vulnhunt.models.specs import describe, resolve
from vulnhunt.service.config import Config, Count, Dollars
from vulnhunt.source.urls import without_credentials

Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=4096)]

_UNLIMITED = f"Neither --budget nor --max-cost is set, so the budget is {DEFAULT_BUDGET} agent invocations."


class Order(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One audit, with the flags of `vulnhunt audit` as fields. What is left out comes from the configuration."""

    target: Name
    profile: Profile | None = None
    budget: Annotated[int, Meta(ge=0, le=1_000_000)] | Literal["auto"] | None = None
    max_cost: Dollars | None = None
    waves: Count | None = None
    scope: Annotated[tuple[Name, ...], Meta(max_length=1000)] = ()
    exclude: Annotated[tuple[Name, ...], Meta(max_length=EXCLUSIONS_MAX)] = ()
    project: Name | None = None  # a path in the target, or an absolute one
    confirmed_only: bool = False
    domain: Name | None = None
    diff: Name | None = None
    ref: Name | None = None
    model: Name | None = None
    verifier_model: Name | None = None
    toolchain: Name | None = None
    no_sandbox: bool = False
    needs_sandbox: bool = False  # refuse the audit if there is none, as `--fail-on SEVERITY` does
    leads: Annotated[tuple[Name, ...], Meta(max_length=20)] = ()
    prior: Annotated[tuple[Name, ...], Meta(max_length=20)] = ()
    skip_unchanged: bool = False
    repo_id: Name | None = None
    idempotency_key: Annotated[str, Meta(min_length=1, max_length=200)] | None = None

    @property
    def digest(self) -> str:
        """The same for a retry, even one with a fresh token in its URL."""
        given = to_builtins(replace(self, target=without_credentials(self.target)))
        return hashlib.sha256(ascii(given).encode()).hexdigest()


class Terms:
    """An order's models and ceilings."""

    def __init__(self, order: Order, config: Config, model_url: str | None) -> None:
        hunting = order.model or config.default_model
        verifying = order.verifier_model or (None if order.model == BUILTIN else config.verifier_model) or hunting
        urls = dict.fromkeys(_addressed(hunting, verifying, model_url), model_url)
        self.model = resolve(hunting, config.models, urls.get(hunting))
        self.verifier_model = resolve(verifying, config.models, urls.get(verifying))
        self.max_cost = order.max_cost or config.max_cost
        for model in (self.model, self.verifier_model):
            if model and self.max_cost and model.price is None:
                raise InputError(
                    f"A money ceiling needs the price of {describe(model)}. Give it in the configuration, "
                    "as `price = { input = 3, output = 15 }` (dollars per million tokens) in the model's table."
                )
        budget, has_model = config.budget if order.budget is None else order.budget, self.model or self.verifier_model
        self.budget = None if budget == "auto" else budget
        self.is_automatic = budget == "auto" and bool(has_model)
        self.notices: list[str] = []
        if has_model and budget is None and self.max_cost is None:
            self.budget = DEFAULT_BUDGET
            self.notices.append(_UNLIMITED)


def _addressed(hunting: str, verifying: str, model_url: str | None) -> list[str]:
    """The models that --model-url is for. One vendor's key is never sent to an address meant for another."""
    specs = [spec for spec in (hunting, verifying) if spec != BUILTIN]
    if model_url is not None and not specs:
        raise InputError("--model-url needs a model, such as --model compatible:NAME.")
    local = [spec for spec in specs if spec.startswith("compatible:")]
    return local or [spec for spec in specs if spec.partition(":")[0] == specs[0].partition(":")[0]]


def domain_of(order: Order, library: Library) -> str | None:
    if order.domain is None:
        return None
    if (domain := library.find_domain(order.domain)) is None:
        names = [file.removesuffix(".md") for file in library.companions]
        raise InputError(
            f"There is no domain {order.domain!r}.{suggestion(order.domain, names)} The domains are {', '.join(names)}."
        )
    return domain.file


def scope_of(order: Order, manifest: Manifest) -> tuple[str, ...]:
    """As paths of the snapshot. The whole target is no scope at all."""
    readable = [file.path for file in manifest.files if file.skipped is None]
    scope = []
    for given in order.scope:
        path = os.path.relpath(given, order.target) if os.path.isabs(given) else given
        path = posixpath.normpath(path if path in readable else path.replace("\\", "/"))
        if path == ".":
            return ()
        if not any(is_under(each, path) for each in readable):
            for file in manifest.files:
                if file.skipped and is_under(path, file.path.rstrip("/")):
                    raise InputError(f"--scope {given!r} was left out of the snapshot: {file.skipped}")
            known = {each.rsplit("/", depth)[0] for each in readable[:20_000] for depth in range(each.count("/") + 1)}
            raise InputError(
                f"--scope {given!r} is not in the target.{suggestion(path, known)} Paths are relative to its root."
            )
        scope.append(path)
    return tuple(sorted(set(scope)))
