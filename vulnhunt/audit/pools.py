"""The hunters, or the verifiers. Each model has a queue of its own, in which audits take turns."""

import logging
from collections.abc import Awaitable, Callable, Collection
from typing import TypeAlias, assert_never

import anyio
from msgspec import Struct

from actors import Crashed, Inbox, Request
from actors.mailbox import Reply
from actors.turns import Turns
from vulnhunt.audit.invocation import Invoke
from vulnhunt.audit.quotas import Quotas
from vulnhunt.formats.run import Reason
from vulnhunt.models.interface import Model

_POLL_S = 0.05

log = logging.getLogger(__name__)


class Load(Struct, frozen=True):
    running: int
    waiting: int


class ReadLoad(Request[Load], frozen=True):
    pass


class Drain(Request[None], frozen=True):
    """Begin no more jobs, ever. Answered once those that have begun are settled."""


PoolMessage: TypeAlias = Invoke | ReadLoad | Drain


class AgentPool:
    def __init__(self, invoker: Callable[[Invoke], Awaitable[Reason | None]], quotas: Quotas) -> None:
        self._invoker = invoker
        self._quotas = quotas
        self._draining = False

    async def __call__(self, inbox: Inbox[PoolMessage]) -> None:
        queues: dict[Model | None, Turns] = {}
        async for letter in inbox:
            match message := letter.message:
                case Invoke():
                    if (model := message.context.model_of(message.role)) not in queues:
                        queues[model] = Turns(0 if self._draining else self._quotas.agents(model))
                    inbox.children.start_soon(self._serve, letter.reply(message), queues[model], message)
                case ReadLoad():
                    letter.reply(message).answer(_load(queues.values()))
                case Drain():
                    self._draining = True
                    for queue in queues.values():
                        queue.resize(0)
                    inbox.start(letter.reply(message), _until_idle, queues.values())
                case _:
                    assert_never(message)

    async def _serve(self, reply: Reply[Reason | None], queue: Turns, job: Invoke) -> None:
        """A job's crash fails its own ask, and no other job."""

        async def in_turn() -> Reason | None:
            async with queue.turn(job.context.run_id):
                return await self._invoker(job)

        try:
            await reply.answer_with(in_turn)
        except Exception as error:
            log.exception("a job crashed", extra={"run_id": job.context.run_id})
            reply.fail(Crashed(f"the job crashed: {error!r}"))


def _load(queues: Collection[Turns]) -> Load:
    return Load(sum(each.taken for each in queues), sum(each.waiting for each in queues))


async def _until_idle(queues: Collection[Turns]) -> None:
    while _load(queues).running:  # noqa: ASYNC110 (it happens once, as the daemon stops)
        await anyio.sleep(_POLL_S)
