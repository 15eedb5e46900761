"""The job of the hunter and verifier pools: one invocation, from drawing its ticket to settling it."""

import logging
from collections.abc import Sequence
from typing import Protocol

from actors import ActorError, Address, Refused, Request
from sandbox.interface import BrokerMessage
from vulnhunt.agents.interface import Agent, AgentFailed
from vulnhunt.audit.agent_sandbox import AgentSandbox
from vulnhunt.audit.asking import insist
from vulnhunt.audit.bank import BankMessage, Draw, Post, Unfunded
from vulnhunt.audit.context import Context
from vulnhunt.audit.toolbox import Toolbox
from vulnhunt.formats.run import Reason, Role
from vulnhunt.method.contract.assignments import Assignment, Pointer
from vulnhunt.method.state.events import Failed, Illegal, Result
from vulnhunt.models.interface import Model
from vulnhunt.source.interface import Source
from vulnhunt.store.interface import StoreError

_SETTLE_REPEATS = 6

log = logging.getLogger(__name__)


class Agents(Protocol):
    def agent(self, model: Model | None) -> Agent:
        """None is the built-in analyst."""

    async def hints(self, source: Source) -> Sequence[Pointer]:
        """The built-in analyst's leads."""


class Invoke(Request[Reason | None], frozen=True, kw_only=True):
    """Answered with why there was no ticket, or with None once the ticket is settled.

    The ticket is drawn when the job starts, not when it is queued, so that a waiting hunter can still give way.
    If the asker stops waiting, the agent is stopped and its ticket stays open until it is reclaimed.
    """

    context: Context
    role: Role
    subject: tuple[str, ...]
    assignment: Assignment
    promised: bool = False


class Invoker:
    def __init__(self, agents: Agents, bank: Address[BankMessage], broker: Address[BrokerMessage]) -> None:
        self._agents = agents
        self._bank = bank
        self._broker = broker

    async def __call__(self, job: Invoke) -> Reason | None:
        draw = Draw(run_id=job.context.run_id, role=job.role, subject=job.subject, promised=job.promised)
        try:
            ticket = await insist(self._bank, draw)
        except Unfunded as refusal:
            return refusal.reason
        sandbox = AgentSandbox(job.context, ticket, job.role, self._broker)
        tools = Toolbox(job.context, ticket, job.role, job.assignment, self._bank, sandbox)
        try:
            result = await self._work(job, tools, ticket)
        finally:
            await sandbox.close()
        try:
            await self._settle(job, tools, result)
        except (Illegal, StoreError) as error:
            await self._settle(job, tools, Failed("failed", f"its result was not stored: {error}"))
        return None

    async def _work(self, job: Invoke, tools: Toolbox, ticket: str) -> Result:
        names = {"run_id": job.context.run_id, "agent_id": ticket}
        agent = self._agents.agent(job.context.model_of(job.role))
        log.debug("agent started", extra=names)
        try:
            await agent.work(job.assignment, tools)
            failure = Failed("failed", "it ended without a result")
        except AgentFailed as error:
            failure = Failed(error.kind, str(error))
        except (ActorError, Refused) as error:
            failure = Failed("lost", str(error))
        except Exception as error:
            log.exception("agent crashed", extra=names)
            failure = Failed("failed", f"internal error: {error!r}")
        log.info("agent %s", "finished" if tools.result else f"ended with no result ({failure.fault})", extra=names)
        return tools.result or failure

    async def _settle(self, job: Invoke, tools: Toolbox, result: Result) -> None:
        """The result is paid for, and settling twice does no harm, so a passing fault is waited out."""
        await insist(self._bank, Post(job.context.run_id, tools.settlement(result)), repeats=_SETTLE_REPEATS)
