"""What may be asked of the gateway, in terms that all three protocols share. Importing this loads no HTTP client."""

from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Struct

from actors import Request
from vulnhunt.formats.run import Usage

Protocol: TypeAlias = Literal["anthropic", "openai", "compatible"]
Count: TypeAlias = Annotated[int, Meta(gt=0)]
Seconds: TypeAlias = Annotated[float, Meta(gt=0)]
Rate: TypeAlias = Annotated[float, Meta(ge=0, le=100_000)]


class Price(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """US dollars per million tokens. A cache rate that is left out is taken at its dearest."""

    input: Rate
    output: Rate
    cached_input: Rate | None = None
    cache_write: Rate | None = None


class Model(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A model's settings: one `[models.NAME]` table of the configuration. It says where the key is, never the key."""

    protocol: Protocol
    model: str
    url: str | None = None
    key_env: str | None = None
    key_file: str | None = None  # a relative path is looked up in systemd's credentials folder
    key_header: str | None = None  # carries the bare key, in place of `Authorization: Bearer`
    headers: dict[str, str] = {}
    query: dict[str, str] = {}
    body: dict[str, Any] = {}
    price: Price | None = None
    context_tokens: Count = 128_000
    output_tokens: Count = 16_000
    output_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"  # for Chat Completions
    effort: str | None = None
    cache_boundaries: bool = True  # mark them in requests, where the protocol can
    concurrency: Count = 8
    requests_per_minute: Count | None = None
    timeout_s: Seconds = 600.0
    idle_timeout_s: Seconds = 300.0

    def __hash__(self) -> int:
        return hash((self.protocol, self.model, self.url))

    @property
    def marks_boundaries(self) -> bool:
        """Chat Completions has no such marks, but gateways take them for Claude, which caches nothing without."""
        return self.cache_boundaries and (self.protocol != "compatible" or "claude" in self.model.lower())


class Tool(Struct, frozen=True):
    name: str
    description: str
    schema: bytes  # JSON Schema of an object


class Call(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # as the model wrote them: not always JSON


class Result(Struct, frozen=True):
    call_id: str
    text: str
    is_error: bool = False


class UserTurn(Struct, frozen=True, kw_only=True):
    results: tuple[Result, ...] = ()
    shared: str = ""  # of a first turn: what comes before `text` for other agents too. Its end is a cache boundary.
    text: str = ""


class ModelTurn(Struct, frozen=True, kw_only=True):
    text: str = ""
    calls: tuple[Call, ...] = ()
    raw: bytes = b""  # the protocol's own form, reasoning included, which is sent back unchanged


class Prompt(Struct, frozen=True, kw_only=True):
    """Tools and system blocks are the prefix that many agents share; each block's end is a cache boundary."""

    tools: tuple[Tool, ...]
    system: tuple[str, ...]  # at most two
    turns: tuple[UserTurn | ModelTurn, ...]

    @property
    def shared(self) -> str:
        return self.turns[0].shared if self.turns and isinstance(self.turns[0], UserTurn) else ""


_WORD = b'{"type":"object","properties":{"word":{"type":"string"}},"required":["word"]}'
PING = Prompt(
    tools=(Tool("ping", "Confirm that the connection works.", _WORD),),
    system=("This is a connection test.",),
    turns=(UserTurn(text='Call the ping tool once, with the word "ready".'),),
)


class Reply(Struct, frozen=True):
    """A whole answer, which may still be empty or have no tool call."""

    turn: ModelTurn
    usage: Usage


class Failure(Struct, frozen=True):
    """No usable answer. `usage` is what may have been billed for it.

    - interrupted: the stream stalled or broke after it began, so asking again costs again
    - truncated: the output limit was reached
    - refused: the model or its vendor declined
    - overflow: the prompt does not fit the context
    - exhausted: passing errors outlasted the gateway's retries
    - unavailable: no request will work (bad key, unknown model, no credit)
    """

    kind: Literal["interrupted", "truncated", "refused", "overflow", "exhausted", "unavailable"]
    detail: str  # fit to show; holds no key
    usage: Usage = Usage()


class Complete(Request[Reply | Failure], frozen=True, kw_only=True):
    """One turn, billed at most once: the gateway retries only what cost nothing. Abandoning it ends the request."""

    model: Model
    prompt: Prompt
    group: str  # the gateway takes turns between groups


class Preflight(Request[Failure | None], frozen=True):
    """One tiny request with no source in it, to which any reply will do."""

    model: Model


class ModelState(Struct, frozen=True, kw_only=True):
    model: str
    in_flight: int
    waiting: int
    paused: str  # why, or empty
    errors: tuple[tuple[str, int], ...]  # (kind, count since the start)


class States(Request[tuple[ModelState, ...]], frozen=True):
    pass


class Lacks(Request[str], frozen=True):
    """Why this process could not use the model now, as far as it can tell with no request. Empty if it could."""

    model: Model


class Probe(Request[Failure | None], frozen=True):
    """A preflight, unless the model's last request from this process went well."""

    model: Model


GatewayMessage: TypeAlias = Complete | Preflight | States | Lacks | Probe


class Permit(Request[float], frozen=True, kw_only=True):
    """What the gateway asks before each request where hosts share a model's limits.

    It waits until the request may be sent, and is then answered with 0. Any more is how long to back off first.
    """

    model: str  # the same on every host
    spacing_s: float
    group: str


class BackOff(Request[None], frozen=True):
    """Tell the other hosts that the server has pushed back."""

    model: str
    wait_s: float


SharedLimits: TypeAlias = Permit | BackOff
