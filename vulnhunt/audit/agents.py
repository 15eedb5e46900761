"""Who does the work: a model behind the gateway, or the built-in analyst."""

from collections.abc import Sequence

from actors import Address
from vulnhunt.agents.interface import Agent
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.agents.loop import ModelAgent
from vulnhunt.analyst.agent import Analyst
from vulnhunt.method.contract.assignments import Pointer
from vulnhunt.method.target.classes import Library
from vulnhunt.models.interface import GatewayMessage, Model
from vulnhunt.source.interface import Source


class RealAgents:
    """Agents keep nothing from one invocation to the next, so one of each kind serves all audits."""

    def __init__(self, gateway: Address[GatewayMessage], library: Library, limits: AgentLimits) -> None:
        self._gateway = gateway
        self._library = library
        self._limits = limits
        self._analyst = Analyst()
        self._by_model: dict[Model | None, Agent] = {None: self._analyst}

    def agent(self, model: Model | None) -> Agent:
        if model is not None and model not in self._by_model:
            self._by_model[model] = ModelAgent(model, self._gateway, self._library, self._limits)
        return self._by_model[model]

    async def hints(self, source: Source) -> Sequence[Pointer]:
        return await self._analyst.hints(source)
