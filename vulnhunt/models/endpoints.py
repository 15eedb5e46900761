"""Where a model's requests go, and the key that goes with them. Only the gateway comes here."""

import os
import re
from urllib.parse import quote, urlencode

from msgspec.structs import replace

from vulnhunt import __version__
from vulnhunt.errors import InputError
from vulnhunt.models import extras, messages
from vulnhunt.models.interface import Model, ModelTurn
from vulnhunt.models.protocols import WIRES
from vulnhunt.models.specs import check_url
from vulnhunt.source.access import credential_path, read_bytes

_HOSTED = {
    "anthropic": ("ANTHROPIC_BASE_URL", "https://api.anthropic.com"),
    "openai": ("OPENAI_BASE_URL", "https://api.openai.com/v1"),
}
_KEY_VARIABLES = {
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "openai": ("OPENAI_API_KEY",),
    "compatible": ("VULNHUNT_MODEL_KEY",),
}
_OPENAI_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}
_HEADER_VALUE = re.compile(r"[!-~]{1,16384}")
# A short key is a placeholder such as "x" or "password". Hiding it mangles words, which matters more in a tool call.
_SECRET_CHARS_MIN = 6
_REAL_KEY_CHARS_MIN = 16
_DETAIL_CHARS_MAX = 600
_KEY_FILE_BYTES_MAX = 64 << 10


class Endpoint:
    """Read anew for each turn, so that a replaced key file takes effect. Raises `InputError`."""

    def __init__(self, model: Model) -> None:
        base = _base_url(model)
        extras.check(model)
        self.key_source, self._key = _key(model)
        if not self._key and any(base == hosted for _, hosted in _HOSTED.values()):
            raise InputError(f"there is no key. Set {self.key_source}, or `key_env` or `key_file` for this model.")
        # Users of one server for several protocols give all of them the address that ends in /v1.
        self.url = (base.removesuffix("/v1") if model.protocol == "anthropic" else base) + WIRES[model.protocol].path
        self.headers = {"content-type": "application/json", "user-agent": f"vulnhunt/{__version__}"}
        self.headers["accept-encoding"] = "identity"
        if self._key:
            header = (model.key_header or "authorization").lower()
            self.headers[header] = f"Bearer {self._key}" if header == "authorization" else self._key
        if model.protocol == "anthropic":
            self.headers["anthropic-version"] = messages.VERSION
        elif model.protocol == "openai" and self.key_source == "OPENAI_API_KEY":
            for variable, header in _OPENAI_HEADERS.items():
                if _HEADER_VALUE.fullmatch(value := os.environ.get(variable, "")):
                    self.headers[header] = value
        self._secrets = {self._key}
        self.headers |= {name.lower(): value for name, value in extras.filled(model.headers, self._secret).items()}
        self.body = extras.filled(model.body, self._secret)
        query = urlencode(extras.filled(model.query, self._secret), quote_via=quote)
        self.url_with_query = f"{self.url}?{query}" if query else self.url  # never shown

    def _secret(self, name: str) -> str:
        source = name.removeprefix("file:")
        value = os.environ.get(name, "").strip() if source == name else _read_key_file(source)
        if not _HEADER_VALUE.fullmatch(value):
            raise InputError(f"{source} is empty or holds no secret: a secret is one word of printable ASCII.")
        self._secrets |= {value, quote(value, safe="")}
        return value

    @property
    def key_hint(self) -> str:
        return f"Check the key in {self.key_source}." if self._key else f"No key was sent: set {self.key_source}."

    def without_key(self, turn: ModelTurn) -> ModelTurn:
        """Transcripts and reports are made of text and calls. `raw` only goes back to the server that sent it."""
        if not any(len(each) >= _REAL_KEY_CHARS_MIN and each.encode() in turn.raw for each in self._secrets):
            return turn
        calls = tuple(replace(call, arguments=self._hide(call.arguments)) for call in turn.calls)
        return replace(turn, text=self._hide(turn.text), calls=calls)

    def _hide(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "[key]") if len(secret) >= _SECRET_CHARS_MIN else text
        return text

    def fit_to_show(self, detail: str) -> str:
        """One short, printable line without the key, which servers do quote back."""
        line = " ".join(self._hide(detail)[: 4 * _DETAIL_CHARS_MAX].split())
        line = "".join(character if character.isprintable() else "?" for character in line)
        return line if len(line) <= _DETAIL_CHARS_MAX else f"{line[:_DETAIL_CHARS_MAX]}..."


def _base_url(model: Model) -> str:
    base = model.url
    if base is None:
        if model.protocol not in _HOSTED:
            raise InputError("it has no address. Set `url` for this model.")
        variable, default = _HOSTED[model.protocol]
        base = os.environ.get(variable) or default
    check_url(base)
    return base.rstrip("/")


def _key(model: Model) -> tuple[str, str]:
    """Where the key is looked for, and the key, which is empty if the server may need none."""
    if model.key_file:
        source, key = model.key_file, _read_key_file(model.key_file)
    else:
        variables = (model.key_env,) if model.key_env else _KEY_VARIABLES[model.protocol]
        source = next((name for name in variables if os.environ.get(name)), variables[0])
        key = os.environ.get(source, "").strip()
    if not key and model.key_env and not model.key_file and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", source):
        raise InputError("`key_env` names no variable that is set. It takes a variable's name, not the key.")
    if not key and (model.key_file or model.key_env):
        raise InputError(f"there is no key in {source}.")
    if key and not _HEADER_VALUE.fullmatch(key):
        raise InputError(f"{source} does not hold a key: a key is one word of printable ASCII.")
    return source, key


def _read_key_file(name: str) -> str:
    path = credential_path(name, "`key_file`")
    try:
        content = read_bytes(path, "the key file", _KEY_FILE_BYTES_MAX, pipe=False)  # a FIFO would block the loop
    except ValueError as error:
        raise InputError(f"the key file {path} cannot be read: {error}.") from None
    return content.decode("utf-8-sig", errors="replace").strip()
