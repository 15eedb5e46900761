"""From what a user typed after `--model` to a model's settings."""

from collections.abc import Iterable, Mapping
from typing import Any, cast, get_args
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from vulnhunt.errors import InputError, suggestion
from vulnhunt.formats.run import BUILTIN
from vulnhunt.models import extras
from vulnhunt.models.interface import Model, Price, Protocol

_IDENTITY = ("protocol", "model", "url", "key_env", "key_file")
_PROTOCOLS = get_args(Protocol)
_SPEC_CHARS_MAX = 500


def resolve(spec: str, named: Mapping[str, Model], url: str | None) -> Model | None:
    """The model that `spec` names, or None for the built-in analyst. `url` overrides its address."""
    if spec == BUILTIN:
        return None
    model = named.get(spec) or _from_protocol(spec, named, url)
    if url is not None and not _same_address(model.url, url):
        # A configured key belongs to the configured address, as does all else that may name a secret.
        model = replace(model, url=url, key_env=None, key_file=None, key_header=None, headers={}, query={}, body={})
    extras.check(model)
    if model.url is not None:
        check_url(model.url)
    elif model.protocol == "compatible":
        raise InputError(
            f"{spec} has no address. Give --model-url, such as http://localhost:8080/v1, or `url` in the configuration."
        )
    return model


def resumed(stored: msgspec.Raw, configured: Iterable[Model]) -> Model | None:
    """Today's settings for the model that a run was accepted with, or those of then if it is no longer configured."""
    if (settings := msgspec.json.decode(stored)) is None:
        return None
    settings["price"] = settings.get("price") and Price(**_known(settings["price"], Price))
    then = Model(**_known(settings, Model))

    def likeness(model: Model) -> int:
        return sum(getattr(model, name) == getattr(then, name) for name in Model.__struct_fields__)

    same = (each for each in configured if all(getattr(each, name) == getattr(then, name) for name in _IDENTITY))
    now = max(same, key=likeness, default=then)
    return replace(now, price=now.price or then.price)


def identity(stored: msgspec.Raw) -> str:
    """Of the settings that a run was accepted with, only those that say which model it is. `resumed` takes them."""
    settings = msgspec.json.decode(stored)
    return msgspec.json.encode(settings and {name: settings.get(name) for name in _IDENTITY}).decode()


def is_known(model: Model, configured: Iterable[Model]) -> bool:
    """Whether its address and its key's place are this process's own choice, and not just a shared database's word."""
    own = (*configured, Model(protocol=model.protocol, model=model.model))
    return any(all(getattr(each, name) == getattr(model, name) for name in _IDENTITY) for each in own)


def _known(settings: Mapping[str, Any], kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in kind.__struct_fields__}


def describe(model: Model | None) -> str:
    return BUILTIN if model is None else f"{model.protocol}:{model.model}"


def check_url(url: str) -> None:
    """The message leaves the address out, because a malformed one may hold a password."""
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isprintable() or " " in url:
        raise InputError("The model's address is not an http:// or https:// URL, such as http://localhost:8080/v1.")
    if "@" in parts.netloc or "?" in url or "#" in url:
        raise InputError(
            "The model's address must have no user, password, query or fragment. "
            "Give a key through its variable, or through `key_env` or `key_file` in the configuration."
        )


def _from_protocol(spec: str, named: Mapping[str, Model], url: str | None) -> Model:
    protocol, colon, name = spec.partition(":")
    if len(spec) > _SPEC_CHARS_MAX or not spec.isprintable():
        raise InputError(f"A model's name is at most {_SPEC_CHARS_MAX} printable characters.")
    if protocol not in _PROTOCOLS:
        prefixed = [f"{known}:{name}" for known in _PROTOCOLS if colon and suggestion(protocol, [known])]
        raise InputError(
            f"Unknown model {spec!r}.{suggestion(spec, [BUILTIN, *named, *prefixed])} Use builtin, anthropic:MODEL, "
            f"openai:MODEL, compatible:MODEL or a name from the configuration ({', '.join(named) or 'it has none'})."
        )
    if not name or name != name.strip():
        raise InputError(f"{spec!r} names no model. Write the model's id right after the colon: {protocol}:MODEL.")
    alike = [model for model in named.values() if (model.protocol, model.model) == (protocol, name)]
    alike.sort(key=lambda model: not _same_address(model.url, url))
    return alike[0] if alike else Model(protocol=cast(Protocol, protocol), model=name)


def _same_address(one: str | None, other: str | None) -> bool:
    return (one or "").rstrip("/") == (other or "").rstrip("/")
