"""The hunters, or the verifiers: a pool for each model, in which audits take turns."""

import math
from collections.abc import Awaitable, Callable

import anyio

from actors import ActorError, Address, Inbox, Letter, Pool, Supervisor
from vulnhunt.audit.invocation import VERIFYING, Invoke
from vulnhunt.audit.quotas import agents_at_once
from vulnhunt.formats.run import Reason
from vulnhunt.models.interface import Model

_MAILBOX = 1024
_WAITING_MAX = 16 * 1024


class Shift:
    """Once it is `closed`, jobs that have not begun never do."""

    def __init__(self, invoker: Callable[[Invoke], Awaitable[Reason | None]], at_once: int | None) -> None:
        self._invoker = invoker
        self._at_once = at_once
        self._idle: anyio.Event | None = None
        self.closed = False
        self.running = 0
        self.present = 0  # running or waiting

    async def __call__(self, inbox: Inbox[Invoke]) -> None:
        pools: dict[Model | None, Address[Invoke]] = {}
        async with Supervisor() as supervisor, anyio.create_task_group() as relays:
            async for letter in inbox:
                admission = letter.message.context.admission
                model = admission.verifier_model if letter.message.role in VERIFYING else admission.model
                if model not in pools:
                    size = self._at_once or agents_at_once(model)
                    pool = Pool[Invoke](self._work, size=size, waiting_max=_WAITING_MAX, group=_run_of)
                    pools[model] = supervisor.spawn(f"pool {len(pools) + 1}", pool, capacity=_MAILBOX)
                relays.start_soon(self._relay, letter, pools[model])
            relays.cancel_scope.cancel()

    async def idle(self) -> None:
        if self.running:
            self._idle = anyio.Event()
            await self._idle.wait()

    async def _relay(self, letter: Letter[Invoke], pool: Address[Invoke]) -> None:
        self.present += 1
        try:
            await letter.answer_with(lambda: pool.ask(letter.message, timeout_s=math.inf))
        except ActorError as error:
            letter.fail(error)
        finally:
            self.present -= 1

    async def _work(self, job: Invoke) -> Reason | None:
        if self.closed:
            await anyio.sleep_forever()
        self.running += 1
        try:
            return await self._invoker(job)
        finally:
            self.running -= 1
            if self._idle and not self.running:
                self._idle.set()


def _run_of(job: Invoke) -> str:
    return job.context.run_id
