"""The one tool loop: ask the model, carry out its calls, and end with an accepted result or a reason."""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
from msgspec import Struct

from actors import ActorError, Address, Crashed
from vulnhunt.agents.corrections import Correct, corrected
from vulnhunt.agents.interface import SUBMITS_MAX, AgentFailed, ToolError, Tools
from vulnhunt.agents.limits import AgentLimits, room_tokens, tokens_in
from vulnhunt.agents.reader import Reader
from vulnhunt.agents.texts import phrase
from vulnhunt.agents.toolset import CORRECT, SUBMIT, Extra, Toolset, decode
from vulnhunt.formats.run import Usage
from vulnhunt.formats.terms import one_line
from vulnhunt.models import interface as models
from vulnhunt.models import pricing
from vulnhunt.models.interface import GatewayMessage, Model

REMINDERS_MAX = 2  # in a row
REPEATS_MAX = 2  # of one interrupted request
CALLS_MAX = 32  # in one turn

_OUTPUT_BYTES_MIN = 400
_FRAME_TOKENS = 12  # what a protocol puts around a message or a call
_CALL_AS_TEXT = re.compile(
    r'<(tool_call|function|invoke)|\[TOOL_CALLS|"(arguments|answers|verdict|summary|assessment)"'
)


class Prefix(Struct, frozen=True, kw_only=True):
    """What all agents of a role in a run share, byte for byte, so that a server can cache it."""

    tools: tuple[models.Tool, ...]
    system: tuple[str, ...]
    result: type  # what `submit` takes
    runs: bool

    @property
    def tokens(self) -> int:
        parts = [*self.system, *(part for tool in self.tools for part in (tool.description, tool.schema))]
        return sum(tokens_in(part) + _FRAME_TOKENS for part in parts)


class Conversation:
    """One invocation. Its history only grows: caches and signed reasoning depend on all that came before."""

    def __init__(
        self,
        model: Model,
        gateway: Address[GatewayMessage],
        limits: AgentLimits,
        tools: Tools,
        prefix: Prefix,
        extras: Mapping[str, Extra] | None = None,
    ) -> None:
        self.reader = Reader(tools)
        self._model = model
        self._gateway = gateway
        self._limits = limits
        self._tools = tools
        self._prefix = prefix
        self._toolset = Toolset(tools, self.reader, prefix.runs, extras)
        self._turns: list[models.UserTurn | models.ModelTurn] = []
        self._context_tokens = self._prefix_tokens = prefix.tokens
        self._requests = self._tokens = self._submits = self._reminders = 0
        self._time_s = 0.0
        self._submitted = ""  # the last submission, with its corrections
        self._warned_at: int | None = None  # how many requests had been made at the first warning
        if self._context_tokens >= room_tokens(model):
            raise AgentFailed("model_unavailable", self._too_small("this role's instructions and tools"))

    @property
    def free_bytes(self) -> int:
        """What more can be shown, leaving room for a submission to be refused and written again."""
        room = room_tokens(self._model)
        reserve = min(self._model.output_tokens, (room - self._prefix_tokens) // 4)
        return max(0, room - reserve - self._context_tokens) * pricing.BYTES_PER_TOKEN

    async def run(self, opening: str, accept: Callable[[Any], Awaitable[None]], shared: str = "") -> None:
        """Return once `accept` has taken a result, or raise `AgentFailed`. `shared` goes before the opening."""
        for block in self._prefix.system:
            self._tools.record("system", block)
        self._say(opening, shared=shared and f"{shared}\n\n")
        if self._context_tokens > room_tokens(self._model):
            raise AgentFailed("failed", self._too_small("the instructions and this assignment"))
        while True:
            turn = await self._next_turn()
            if turn is None or not turn.calls:
                self._remind(turn)
                continue
            self._reminders = 0
            started = anyio.current_time()
            results = await self._carry_out(turn.calls, accept)
            if results is None:
                return
            self._time_s += anyio.current_time() - started
            self._say("", results)

    async def _next_turn(self) -> models.ModelTurn | None:
        """The model's reply, or None if the output limit cut it off."""
        detail = ""
        for _ in range(REPEATS_MAX + 1):
            outcome = await self._request()
            if isinstance(outcome, models.Reply):
                self._heard(outcome)
                return outcome.turn
            self._tools.record("failure", f"{outcome.kind}: {outcome.detail}")
            match outcome.kind:
                case "interrupted":
                    detail = outcome.detail
                case "truncated":
                    return None
                case "refused":
                    raise AgentFailed("refused", outcome.detail)
                case "unavailable":
                    raise AgentFailed("model_unavailable", outcome.detail)
                case "exhausted":
                    raise AgentFailed("failed", outcome.detail)
                case "overflow":
                    advice = f"Set context_tokens, now {self._model.context_tokens}, to what the server allows."
                    raise AgentFailed("failed", f"the prompt overflowed the context ({outcome.detail}). {advice}")
        raise AgentFailed("failed", f"the reply was interrupted {REPEATS_MAX + 1} times: {detail}")

    async def _request(self) -> models.Reply | models.Failure:
        if reached := self._reached():
            raise AgentFailed("failed", f"no result was submitted within {reached}")
        prompt = models.Prompt(tools=self._prefix.tools, system=self._prefix.system, turns=tuple(self._turns))
        worst = pricing.worst_case_microusd(self._model, prompt)
        await self._tools.hold(worst)
        request = models.Complete(model=self._model, prompt=prompt, group=self._tools.source.root.parent.name)
        started = anyio.current_time()
        try:
            outcome = await self._gateway.ask(request, timeout_s=self._limits.wait_s)
        except ActorError as error:
            # Nobody knows whether it was sent, so it is charged as if it had run to its limit.
            usage = Usage(requests=1, cost_microusd=worst, estimated=True, unpriced=self._model.price is None)
            outcome = models.Failure("interrupted" if isinstance(error, Crashed) else "exhausted", str(error), usage)
        await self._tools.charge(outcome.usage)
        # A wait beyond the request's own deadline was spent in a queue or a pause, which is not the agent's doing.
        self._time_s += min(anyio.current_time() - started, self._model.timeout_s)
        self._tokens += outcome.usage.input_tokens + outcome.usage.output_tokens
        self._requests += 1
        return outcome

    def _heard(self, reply: models.Reply) -> None:
        turn, usage = reply.turn, reply.usage
        if turn.text.strip():
            self._tools.record("model", turn.text)
        for call in turn.calls:
            self._tools.record("model", f"{call.name} {call.arguments}")
        if not (turn.calls or turn.text.strip()):
            return  # servers refuse a history with an empty message in it
        self._turns.append(turn)
        written = tokens_in(turn.text) + sum(tokens_in(call.arguments) + _FRAME_TOKENS for call in turn.calls)
        # A count far below our estimate is a server's that drops old text in silence, or leaves out what it cached.
        believed = not usage.estimated and usage.input_tokens > self._context_tokens // 2
        self._context_tokens = usage.input_tokens if believed else self._context_tokens
        self._context_tokens += max(written, usage.output_tokens)

    async def _carry_out(
        self, calls: tuple[models.Call, ...], accept: Callable[[Any], Awaitable[None]]
    ) -> tuple[models.Result, ...] | None:
        """None once a result is accepted."""
        results: dict[int, models.Result] = {}
        # A submission goes first: it was written before the model saw what the turn's other calls would show.
        order = sorted(range(len(calls)), key=lambda index: calls[index].name not in (SUBMIT, CORRECT))
        for place, index in enumerate(order):
            call = calls[index]
            try:
                if call.name in (SUBMIT, CORRECT) and place == 0:
                    await self._submit(call, accept)
                    return None
                if call.name in (SUBMIT, CORRECT) or place >= CALLS_MAX:
                    raise ToolError(phrase("reminders", "too_many").format(calls=CALLS_MAX))
                if self.free_bytes < _OUTPUT_BYTES_MIN:
                    raise ToolError(phrase("reminders", "no_room"))
                text = await self._toolset.call(call, min(self._limits.tool_output_bytes, self.free_bytes))
                results[index] = models.Result(call.id, text)
            except ToolError as error:
                results[index] = models.Result(call.id, str(error), is_error=True)
            self._context_tokens += tokens_in(results[index].text) + _FRAME_TOKENS
            self._tools.record("error" if results[index].is_error else "tool", results[index].text)
        return tuple(results[index] for index in range(len(calls)))

    async def _submit(self, call: models.Call, accept: Callable[[Any], Awaitable[None]]) -> None:
        if call.name == CORRECT:
            call = models.Call(call.id, SUBMIT, corrected(self._submitted, decode(call, Correct)))
        self._submitted = call.arguments
        self._submits += 1
        try:
            await accept(decode(call, self._prefix.result))
        except ToolError as error:
            if self._submits >= SUBMITS_MAX:
                self._tools.record("error", str(error))
                raise AgentFailed("failed", f"{SUBMITS_MAX} submissions were discarded; the last: {error}") from None
            advice = phrase("reminders", "discarded").format(tries=SUBMITS_MAX - self._submits)
            raise ToolError(f"{error}\n{advice}") from None
        self._tools.record("tool", "Accepted.")

    def _remind(self, turn: models.ModelTurn | None) -> None:
        if turn is None:
            lapse = "truncated"
        elif not turn.text.strip():
            lapse = "empty"
        else:
            lapse = "call_as_text" if _CALL_AS_TEXT.search(turn.text) else "prose"
        self._reminders += 1
        if self._reminders > REMINDERS_MAX:
            said = f": {one_line(turn.text[:200])!r}" if turn and lapse != "empty" else ""
            raise AgentFailed("failed", f"after {REMINDERS_MAX} reminders, {phrase('lapses', lapse)}{said}")
        self._say(phrase("reminders", lapse))

    def _say(self, text: str, results: tuple[models.Result, ...] = (), shared: str = "") -> None:
        self._context_tokens += tokens_in(shared + text) + _FRAME_TOKENS
        if near := self._near():
            self._warned_at = self._requests if self._warned_at is None else self._warned_at
            text = f"{text}\n\n{phrase('reminders', 'near').format(limit=near)}".lstrip()
        if text:
            self._tools.record("vulnhunt", shared + text)
        self._turns.append(models.UserTurn(results=results, shared=shared, text=text))

    def _near(self) -> str:
        """The limit that leaves about enough for a submission and its corrections, if any does."""
        limits = self._limits
        if self.free_bytes < 4 * _OUTPUT_BYTES_MIN:
            return "context"
        if self._requests and limits.turns - self._requests <= SUBMITS_MAX:
            return "turn"
        if self._tokens + (SUBMITS_MAX + 1) * self._context_tokens > limits.tokens:
            return "token"
        if self._time_s > 0.8 * limits.time_s:
            return "time"
        return ""

    def _reached(self) -> str:
        limits = self._limits
        if self._context_tokens > room_tokens(self._model):
            return f"the model's context of {self._model.context_tokens} tokens"
        if self._requests >= limits.turns:
            return f"the limit of {limits.turns} turns"
        if self._tokens + self._context_tokens > limits.tokens:
            return f"the limit of {limits.tokens} tokens"
        # One slow step can pass the warning and the limit together. The agent still gets to answer the warning.
        if self._time_s > limits.time_s and self._warned_at not in (None, self._requests):
            return f"the limit of {limits.time_s:g} s"
        return ""

    def _too_small(self, what: str) -> str:
        return (
            f"the context of {self._model.model} is too small: {what} take about {self._context_tokens} tokens, and "
            f"{self._model.context_tokens} less {self._model.output_tokens} for output leaves "
            f"{room_tokens(self._model)}. Use a model with more context, and set its context_tokens."
        )
