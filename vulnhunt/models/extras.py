"""The headers, query and body fields that a configured model adds to each request.

Settings are stored with each run, so a secret among them is only named, as `${VARIABLE}` or `${file:PATH}`.
"""

import re
from collections.abc import Callable
from typing import Any

from vulnhunt.errors import InputError
from vulnhunt.models.interface import Model

_SECRET = re.compile(r"\$\{([A-Z_][A-Z0-9_]*|file:[^}]+)\}")
_CREDENTIAL = re.compile(r"(key|token|secret|password|auth|authorization|cookie|signature|\bsig|credentials?)$", re.I)
_HEADER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")
_HEADER_TEXT = re.compile(r"[!-~]([ -~]{0,8190}[!-~])?")
_OUR_HEADERS = {"host", "content-length", "content-type", "transfer-encoding", "connection", "accept-encoding"}
# These would change what the model is shown, what a reply can cost, or what the vendor keeps.
_OUR_FIELDS = {"model", "messages", "input", "system", "tools", "stream", "n", "store", "truncation"}
_OUR_FIELDS |= {"max_tokens", "max_completion_tokens", "max_output_tokens"}


def check(model: Model) -> None:
    """No message quotes a value, which may be a secret."""
    for name in (*model.headers, *([] if model.key_header is None else [model.key_header])):
        if not _HEADER_NAME.fullmatch(name):
            raise InputError("A name in `headers` or `key_header` is not up to 100 letters, digits and hyphens.")
        if name.lower() in _OUR_HEADERS:
            raise InputError(f"The header {name} cannot be configured: vulnhunt sets it.")
    for name, value in model.headers.items():
        if not _HEADER_TEXT.fullmatch(value):
            raise InputError(f"`headers.{name}` must be one line of printable ASCII, with no space at either end.")
    if ours := sorted(_OUR_FIELDS & model.body.keys()):
        raise InputError(f"`body` cannot set {', '.join(ours)}: vulnhunt does. `output_tokens` limits a reply.")
    for table in ("headers", "query", "body"):
        _each_text(getattr(model, table), table, _check_text)


def _check_text(name: str, text: str) -> str:
    advice = 'Write "${VARIABLE}", in capitals, or "${file:PATH}".'
    if "${" in _SECRET.sub("", text):
        raise InputError(f"`{name}` names no variable or file. {advice}")
    if _CREDENTIAL.search(name) and not name.endswith("cache_key") and not _SECRET.search(text):
        raise InputError(f"`{name}` looks like a secret, and settings are stored with each run. {advice}")
    return text


def filled(table: dict[str, Any], read: Callable[[str], str]) -> dict[str, Any]:
    """The table with each secret in place. `read` is given `VARIABLE` or `file:PATH`."""
    return dict(_each_text(table, "", lambda _, text: _SECRET.sub(lambda found: read(found[1]), text)))


def merged(ours: dict[str, Any], extra: dict[str, Any]) -> dict[str, Any]:
    """Tables of one name are joined, so that `reasoning.summary` does not remove `reasoning.effort`."""
    return ours | {
        name: merged(ours[name], value) if isinstance(value, dict) and isinstance(ours.get(name), dict) else value
        for name, value in extra.items()
    }


def _each_text(value: Any, name: str, change: Callable[[str, str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _each_text(each, f"{name}.{key}", change) for key, each in value.items()}
    if isinstance(value, list):
        return [_each_text(each, name, change) for each in value]
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise InputError(f"`{name}` is too large a number.")
    return change(name, value) if isinstance(value, str) else value
