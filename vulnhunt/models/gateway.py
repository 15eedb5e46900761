"""The actor through which every model request goes. It alone holds keys and connections, and it decides on retries."""

import hashlib
import logging
import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Final, assert_never

import anyio
from msgspec.structs import replace

from actors import ActorError, Address, Inbox, Refused
from vulnhunt.errors import InputError
from vulnhunt.models.endpoints import Endpoint
from vulnhunt.models.exchange import Exchange
from vulnhunt.models.interface import (
    PING,
    BackOff,
    Complete,
    Failure,
    GatewayMessage,
    Lacks,
    Model,
    Permit,
    Preflight,
    Probe,
    Prompt,
    Reply,
    SharedLimits,
    States,
)
from vulnhunt.models.limiter import Attempt, Limiter, backoff_s
from vulnhunt.models.rejections import Rejection
from vulnhunt.models.specs import describe
from vulnhunt.models.transport import Transport

log = logging.getLogger(__name__)

PREFLIGHT_OUTPUT_TOKENS = 32
SERVER_ERRORS_MAX = 4  # for one request
REJECTIONS_MAX = 20  # for one request, while others get through
_PERMIT_S = 3600.0  # then it is asked for again
_SHARING_S = 5.0
_RETRY_S = 0.5


class Gateway:
    """When credit runs out, `wait_for_credit` keeps requests waiting and lets one through now and then as a probe.

    With `shared`, rates and back-offs hold across hosts, and nothing is sent while this host is out of touch with them.
    """

    def __init__(
        self, *, wait_for_credit: bool, transport: Transport | None = None, shared: Address[SharedLimits] | None = None
    ) -> None:
        self._shared = shared
        self._wait_for_credit = wait_for_credit
        self._transport = transport
        self._limiters: dict[Hashable, Limiter] = {}

    async def __call__(self, inbox: Inbox[GatewayMessage]) -> None:
        self._limiters = {}
        try:
            async with anyio.create_task_group() as requests:
                async for letter in inbox:
                    match message := letter.message:
                        case Complete(model=model, prompt=prompt, group=group):
                            reply = letter.reply(message)
                            requests.start_soon(reply.answer_with, self._complete, model, prompt, group)
                        case Preflight():
                            requests.start_soon(letter.reply(message).answer_with, self._preflight, message.model)
                        case States():
                            letter.reply(message).answer(tuple(each.state() for each in self._limiters.values()))
                        case Lacks():
                            letter.reply(message).answer(self._lacks(message.model))
                        case Probe():
                            requests.start_soon(letter.reply(message).answer_with, self._probe, message.model)
                        case _:
                            assert_never(message)
                requests.cancel_scope.cancel()
        finally:
            if self._transport is not None:
                with anyio.move_on_after(2, shield=True):
                    await self._transport.aclose()

    def _connections(self) -> Transport:
        if self._transport is None:
            from vulnhunt.models.connections import Connections  # an audit without a model never imports httpx

            self._transport = Connections()
        return self._transport

    def _lacks(self, model: Model) -> str:
        try:
            limiter = self._limiters.get(_identity(model, Endpoint(model)))
        except InputError as error:
            return str(error)
        # Only a request that waits can end a pause.
        return f"it is paused, {limiter.paused}" if limiter and limiter.paused and limiter.turns.taken else ""

    async def _probe(self, model: Model) -> Failure | None:
        with suppress(InputError, KeyError):
            if self._limiters[_identity(model, Endpoint(model))].is_well:
                return None
        return await self._preflight(model)

    async def _preflight(self, model: Model) -> Failure | None:
        # A server refuses an output limit that is below the budget for thinking, which `body` may set.
        small = model if model.body else replace(model, output_tokens=min(model.output_tokens, PREFLIGHT_OUTPUT_TOKENS))
        outcome = await self._complete(small, PING, "preflight")
        if isinstance(outcome, Failure) and outcome.kind == "interrupted":
            outcome = await self._complete(small, PING, "preflight")
        return None if isinstance(outcome, Reply) or outcome.kind in ("truncated", "refused") else outcome

    async def _complete(self, model: Model, prompt: Prompt, group: str) -> Reply | Failure:
        try:
            endpoint = Endpoint(model)
        except InputError as error:
            return Failure("unavailable", str(error))
        if (limiter := self._limiters.get(identity := _identity(model, endpoint))) is None:
            limiter = self._limiters[identity] = Limiter(model, hashlib.sha256(ascii(identity).encode()).hexdigest())
        limiter.tighten(model)
        verdicts_seen = limiter.verdicts
        async with limiter.turns.turn(group), limiter.prefixes.turn(model, prompt) as cached:
            outcome = await self._persist(model, prompt, group, endpoint, limiter, verdicts_seen, cached)
        limiter.is_well = isinstance(outcome, Reply) or outcome.kind not in ("unavailable", "exhausted")
        if isinstance(outcome, Failure):
            return replace(outcome, detail=endpoint.fit_to_show(outcome.detail))
        limiter.proven |= prompt is not PING
        return outcome

    async def _persist(
        self,
        model: Model,
        prompt: Prompt,
        group: str,
        endpoint: Endpoint,
        limiter: Limiter,
        verdicts_seen: int,
        cached: Callable[[], None],
    ) -> Reply | Failure:
        """Send until the model starts on the request, or until that is hopeless."""
        rejections = server_errors = 0
        while True:
            attempt = await limiter.admit(verdicts_seen, model.timeout_s)
            if isinstance(attempt, Failure):
                return attempt
            if not limiter.takes_boundaries:
                model = replace(model, cache_boundaries=False)
            if not limiter.takes_max_tokens:
                model = replace(model, output_field="max_completion_tokens")
            try:
                if self._shared and not await _is_permitted(self._shared, limiter, attempt, group):
                    continue
                attempt.send()
                exchange = Exchange(model, prompt, endpoint, partial(_begin, attempt, cached))
                outcome = await exchange.run(self._connections())
            finally:
                attempt.close()
            if not isinstance(outcome, Rejection):
                if isinstance(outcome, Failure) and prompt is not PING:
                    limiter.errors[outcome.kind] += 1
                return outcome
            rejection = replace(outcome, detail=endpoint.fit_to_show(outcome.detail))
            limiter.errors[rejection.kind] += 1
            limiter.is_well &= rejection.kind != "unreachable"
            log.info("%s: %s", describe(model), rejection.explanation)
            match rejection.kind:
                case "no_cache_boundaries" if model.cache_boundaries:
                    limiter.takes_boundaries = False
                case "no_max_tokens" if model.protocol == "compatible" and model.output_field == "max_tokens":
                    limiter.takes_max_tokens = False
                case "server_error":
                    if (server_errors := server_errors + 1) >= SERVER_ERRORS_MAX:
                        return Failure("exhausted", f"{rejection.detail} (tried {server_errors} times)")
                    await anyio.sleep(min(rejection.wait_s or backoff_s(server_errors), model.timeout_s))
                case "no_credit":
                    self._run_dry(limiter, attempt, rejection, model)
                case "rate_limited" | "overloaded" | "unreachable":
                    wait_s = self._hold_back(limiter, attempt, rejection, model)
                    rejections += limiter.setbacks == 1  # the one before it got through
                    # A server that cannot be reached from here may well serve the other hosts.
                    if self._shared and wait_s and rejection.kind != "unreachable":
                        with suppress(ActorError, Refused):
                            back_off = BackOff(limiter.shared_as, min(wait_s, model.timeout_s))
                            await self._shared.ask(back_off, timeout_s=_SHARING_S)
                    if rejections >= REJECTIONS_MAX:
                        return Failure("exhausted", f"{rejection.detail} (tried {rejections} times)")
                case _:
                    limiter.paused = ""
                    return _final(rejection, endpoint, limiter)

    def _run_dry(self, limiter: Limiter, attempt: Attempt, rejection: Rejection, model: Model) -> None:
        if not self._wait_for_credit:
            limiter.turn_away(Failure("unavailable", rejection.explanation))
            return
        if not limiter.paused:
            log.warning("%s is paused, %s", describe(model), rejection.explanation)
        limiter.paused = rejection.explanation
        limiter.shut(attempt, None)

    def _hold_back(self, limiter: Limiter, attempt: Attempt, rejection: Rejection, model: Model) -> float:
        wait_s = limiter.shut(attempt, rejection.wait_s)
        if limiter.paused or not limiter.setbacks:
            return wait_s
        troubled_s = anyio.current_time() - limiter.troubled_since
        if troubled_s >= model.timeout_s or limiter.setbacks >= self._setbacks_max(rejection, limiter):
            kind: Final = "unavailable" if rejection.kind == "unreachable" else "exhausted"
            limiter.turn_away(Failure(kind, f"{rejection.detail} (tried for {troubled_s:.0f} s)"))
        return wait_s

    def _setbacks_max(self, rejection: Rejection, limiter: Limiter) -> float:
        """A wrong address should be reported soon. A server that has worked is worth waiting for, most in a daemon."""
        if rejection.kind == "rate_limited" or rejection.wait_s:
            return math.inf
        if not limiter.proven:
            return 3 if rejection.kind == "unreachable" else 5
        return 6 if rejection.kind == "unreachable" and not self._wait_for_credit else math.inf


def _identity(model: Model, endpoint: Endpoint) -> tuple[str, str, str]:
    """A credential goes by its name, since each systemd unit has it at another path."""
    return endpoint.url, model.model, model.key_file or endpoint.key_source


async def _is_permitted(shared: Address[SharedLimits], limiter: Limiter, attempt: Attempt, group: str) -> bool:
    """If not, the attempt goes back to the gate."""
    permit = Permit(model=limiter.shared_as, spacing_s=limiter.spacing_s, group=group)
    try:
        wait_s = await shared.ask(permit, timeout_s=_PERMIT_S)
    except ActorError:
        await anyio.sleep(_RETRY_S)
        return False
    if wait_s:
        limiter.give_way(wait_s)
    return not wait_s and attempt.round == limiter.round


def _begin(attempt: Attempt, cached: Callable[[], None]) -> None:
    attempt.begin()
    cached()


def _final(rejection: Rejection, endpoint: Endpoint, limiter: Limiter) -> Failure:
    if rejection.kind == "refused" or rejection.kind == "overflow":
        return Failure(rejection.kind, rejection.explanation)
    if rejection.kind == "unauthorized":
        return Failure("unavailable", f"access is denied. {endpoint.key_hint} {rejection.detail}")
    if rejection.kind == "not_found":
        return Failure("unavailable", f"check the model's name and its address, {endpoint.url}. {rejection.detail}")
    # Once other turns have been answered, the fault lies in this conversation and need not end the audit.
    return Failure("exhausted" if limiter.proven else "unavailable", rejection.explanation)
