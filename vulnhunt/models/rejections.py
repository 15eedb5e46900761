"""What a server's error means. The body decides before the status does: exhausted credit can be a 429."""

import email.utils
import json
import re
import time
from collections.abc import Mapping
from typing import Literal, TypeAlias

import orjson
from msgspec import Struct

Kind: TypeAlias = Literal[
    "rate_limited",  # this and the next two hold back every request to the model
    "overloaded",
    "unreachable",
    "server_error",  # may be this request's doing, so only it waits
    "no_credit",
    "unauthorized",
    "not_found",
    "invalid",
    "no_cache_boundaries",
    "no_max_tokens",
    "overflow",
    "refused",
]

_LEAD_INS = {
    "overflow": "the prompt does not fit; check context_tokens. ",
    "no_credit": "out of credit: ",
    "invalid": "the request was rejected: ",
}
_WAIT_MAX_S = 3600.0
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|spend_limit_(reached|exceeded)|usage_limit_exceeded"
    r"|billing_(not_active|error|hard_limit)|credit balance is too low|reached your specified [\w ]*usage limits"
    r"|insufficient (credits|balance)"
)
_OVERFLOW = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|request too large|prompt is too long"
    r"|maximum context length|exceeds? the (available )?context|exceed context limit|context size has been exceeded"
)
_REFUSED = re.compile(r"(cyber|bio|content)_policy|content_filter|invalid_prompt|content filtering policy|was flagged")
_BOUNDARY = re.compile(r"cache.breakpoint|cache_control")
_NO_MODEL = re.compile(r"model_not_found|not_found_error|not a valid model|model\b.{0,120}(does not exist|not found)")
# An error inside a stream has no status of its own.
_STATUS_OF = {
    "rate_limit": 429,
    "slow_down": 429,
    "overloaded": 529,
    "authentication": 401,
    "invalid_api_key": 401,
    "permission": 403,
    "invalid_request": 400,
}


class Rejection(Struct, frozen=True):
    """A request that the model did not start on, and that cost nothing."""

    kind: Kind
    detail: str  # the server's words, which may quote the key
    wait_s: float | None = None

    @property
    def explanation(self) -> str:
        return _LEAD_INS.get(self.kind, "") + self.detail


def classify(status: int, headers: Mapping[str, str], body: bytes) -> Rejection:
    codes, message, inner_status = _read_error(body)
    detail = f"HTTP {status}: {message}" if status != 200 else f"the server reported: {message}"
    if status == 200:
        status = inner_status or next((value for word, value in _STATUS_OF.items() if word in codes), 500)
    if request_id := headers.get("request-id") or headers.get("x-request-id"):
        detail += f" (request {request_id})"
    wait_s = _wait_s(headers)
    kind = _by_words(f"{codes} {message[:2000]}".lower(), status) or _by_status(status, wait_s)
    passing = kind in ("rate_limited", "overloaded", "server_error")
    if headers.get("x-should-retry") == "false" and passing:
        kind = "invalid"
    elif headers.get("x-should-retry") == "true" and kind in ("invalid", "unauthorized", "not_found"):
        kind = "server_error"
    return Rejection(kind, detail, wait_s)


def _by_words(words: str, status: int) -> Kind | None:
    if _NO_CREDIT.search(words):
        return "no_credit"
    if _REFUSED.search(words):
        return "refused"
    if _OVERFLOW.search(words):
        return "overflow"
    if status in (400, 422) and _BOUNDARY.search(words):
        return "no_cache_boundaries"
    if status in (400, 422) and "max_tokens" in words and "max_completion_tokens" in words:
        return "no_max_tokens"
    return "not_found" if status < 429 and _NO_MODEL.search(words) else None


def _by_status(status: int, wait_s: float | None) -> Kind:
    if status == 429 or (status == 402 and wait_s is not None):
        return "rate_limited"
    if status in (502, 503, 529) or (status >= 500 and wait_s is not None):
        return "overloaded"
    if status in (408, 409) or status >= 500:
        return "server_error"
    if status < 400 or status in (404, 405, 410):
        return "not_found"
    kinds: dict[int, Kind] = {401: "unauthorized", 402: "no_credit", 403: "unauthorized", 413: "overflow"}
    return kinds.get(status, "invalid")


def _read_error(body: bytes) -> tuple[str, str, int | None]:
    """The error's codes as one string, its message, and the status that it names, in any vendor's form."""
    text = body.decode(errors="replace").strip() or "no explanation"
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        return "", text, None
    if isinstance(document, list) and document:
        document = document[0]
    error = (document.get("error") or document) if isinstance(document, dict) else document
    if not isinstance(error, dict):
        return "", error if isinstance(error, str) else text, None
    details, code, message = error.get("details"), error.get("code"), error.get("message")
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and (raw := metadata.get("raw")):  # OpenRouter's own message names no cause
        message = f"{message}: {raw if isinstance(raw, str) else json.dumps(raw)}"
    detailed = details.get("error_code") if isinstance(details, dict) else None
    codes = error.get("type"), code, error.get("param"), detailed
    return (
        " ".join(each for each in codes if isinstance(each, str)),
        message if isinstance(message, str) and message else text,
        code if isinstance(code, int) and 400 <= code < 600 else None,
    )


def _wait_s(headers: Mapping[str, str]) -> float | None:
    for name, unit_s in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name, "")
        try:
            wait_s = float(value) * unit_s
        except ValueError:
            try:
                wait_s = email.utils.parsedate_to_datetime(value).timestamp() - time.time()
            except (ValueError, OverflowError):
                continue
        if wait_s > 0:
            return min(wait_s, _WAIT_MAX_S)
    return None
