"""Sending the stored events to the operator's webhooks. Each hook has a task of its own, for which nothing waits."""

import base64
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

import anyio
from anyio.abc import TaskStatus
from msgspec.json import encode
from msgspec.structs import replace

from actors import ActorError, Refused
from vulnhunt import __version__
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.index_messages import Announce, MoveDelivery, NameHooks
from vulnhunt.audit.offloading import now
from vulnhunt.errors import InputError
from vulnhunt.method.index.events import Event, of_daily_ceiling
from vulnhunt.models.connections import Connections
from vulnhunt.models.transport import TransportError
from vulnhunt.service.config import Webhook
from vulnhunt.service.runtime import Runtime
from vulnhunt.service.webhook_forms import for_slack, signed
from vulnhunt.source.access import credential_path, read_bytes

KEPT_DAYS = 7
PAUSES_S = (2, 10, 60, 300, 1800, 3600)  # after each failure, and the last from then on
_SEND_S = 15
_TAKEN_S = 30  # longer than sending takes, so that no other daemon sends it meanwhile
_ROUND_S = 1.0
_NAMING_S = 3600.0
_KEY_BYTES_MIN = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hook:
    name: str
    settings: Webhook = field(repr=False)
    url: str = field(repr=False)  # Slack's is itself a secret
    key: bytes = field(repr=False)

    def body(self, event: Event) -> bytes | None:
        """None if the hook does not want it."""
        wanted = tuple(each for each in event.findings if each.grade in self.settings.grades)
        if event.type not in self.settings.events or (event.findings and not wanted):
            return None
        return (for_slack if self.settings.form == "slack" else encode)(replace(event, findings=wanted))


def hooks_of(configured: Mapping[str, Webhook]) -> list[Hook]:
    """Raises `InputError`, which shows no address and no secret."""
    hooks = []
    for name, settings in configured.items():
        try:
            hooks.append(Hook(name, settings, _url(settings), _key(settings)))
        except InputError as error:
            raise InputError(f"In the configuration, webhooks.{name}: {error}") from None
    return hooks


def _read(name: str, key: str) -> str:
    try:
        return read_bytes(credential_path(name, key), key, 8192, pipe=False).decode("utf-8-sig").strip()
    except ValueError:
        raise InputError(f"{key} must name a file of UTF-8 text.") from None


def _url(settings: Webhook) -> str:
    if bool(settings.url) == bool(settings.url_file):
        raise InputError("give one of url and url_file.")
    url = _read(settings.url_file, "url_file") if settings.url_file else (settings.url or "").strip()
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and " " not in url and "@" not in parts.netloc
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise InputError("the address must be an http:// or https:// URL in ASCII, with no user or password.")


def _key(settings: Webhook) -> bytes:
    if not settings.secret_file:
        if settings.form != "slack":
            raise InputError("secret_file is required, so that the receiver can tell who sends.")
        return b""
    secret = _read(settings.secret_file, "secret_file")
    try:
        key = base64.b64decode(secret[6:], validate=True) if secret.startswith("whsec_") else secret.encode()
    except ValueError:
        raise InputError("a secret that starts with whsec_ must go on in base64.") from None
    if len(key) < _KEY_BYTES_MIN:
        raise InputError(f"the secret must have at least {_KEY_BYTES_MIN} bytes.")
    return key


def _in(seconds: float) -> str:
    return now(-seconds / 86_400)


class Sender:
    def __init__(self, runtime: Runtime, hooks: list[Hook]) -> None:
        self._runtime = runtime
        self._keeper = runtime.actors.keeper
        self._hooks = hooks
        self._connections = Connections()
        self._announced_on = ""

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        """It has started once the hooks are named, so that they miss no run that this daemon ends."""
        with anyio.move_on_after(_SEND_S), suppress(Refused, ActorError):
            if self._hooks:
                await self._name_hooks()
        task_status.started()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_repeat, self._name_hooks)
                tasks.start_soon(_repeat, self._watch_ceiling)
                for hook in self._hooks:
                    tasks.start_soon(_repeat, partial(self._deliver, hook))
        finally:
            with anyio.move_on_after(2, shield=True):
                await self._connections.aclose()

    async def _name_hooks(self) -> float:
        await self._keeper.ask(NameHooks(tuple(each.name for each in self._hooks), now(KEPT_DAYS)), timeout_s=ANSWER_S)
        return _NAMING_S

    async def _watch_ceiling(self) -> float:
        if self._hooks and self._announced_on != (at := now())[:10] and self._runtime.statuses.counts()["held"]:
            event = of_daily_ceiling(at, self._runtime.config.fleet.daily_cost)
            await self._keeper.ask(Announce(event), timeout_s=ANSWER_S)
            self._announced_on = at[:10]
        return _ROUND_S

    async def _deliver(self, hook: Hook) -> float:
        if (delivery := await self._runtime.stored.query(lambda rows: rows.index.due(hook.name, now()))) is None:
            return _ROUND_S
        taken = delivery._replace(due=_in(_TAKEN_S), attempts=delivery.attempts + 1)
        if not await self._keeper.ask(MoveDelivery(delivery, taken.due), timeout_s=ANSWER_S):
            return 0
        body, again = hook.body(event := delivery.event), None
        if failure := body and await self._send(hook, event.id, body):
            pause_s = PAUSES_S[min(delivery.attempts, len(PAUSES_S) - 1)]
            if taken.attempts > len(PAUSES_S) and event.timestamp < now(KEPT_DAYS):
                log.error("webhook %s: %s; event %s is given up", hook.name, failure, event.id)
            else:
                log.warning("webhook %s: %s; event %s is sent again in %d s", hook.name, failure, event.id, pause_s)
                again = _in(pause_s)
        await self._keeper.ask(MoveDelivery(taken, again), timeout_s=ANSWER_S)
        return _ROUND_S if failure or (body and hook.settings.form == "slack") else 0  # Slack takes one a second

    async def _send(self, hook: Hook, event_id: str, body: bytes) -> str:
        """Gives what went wrong. The answer's body is not read."""
        headers = {"content-type": "application/json", "user-agent": f"vulnhunt/{__version__}"}
        headers |= signed(hook.key, event_id, int(time.time()), body) if hook.key else {}
        try:
            with anyio.fail_after(_SEND_S):
                async with self._connections.post(hook.url, headers, body) as response:
                    return "" if 200 <= response.status < 300 else f"it answered with HTTP status {response.status}"
        except TimeoutError:
            return f"it did not answer within {_SEND_S} s"
        except TransportError as error:
            return str(error).replace(hook.url, "its address")[:300]


async def _repeat(step: Callable[[], Awaitable[float]]) -> None:
    """Each step gives the pause before the next."""
    while True:
        try:
            pause_s = await step()
        except Exception as error:
            log.warning("webhooks are put off: %s", error, exc_info=not isinstance(error, Refused | ActorError))
            pause_s = _TAKEN_S
        await anyio.sleep(pause_s)
