"""The ceilings of agents that work outside any run, one at a time. The bank counts their money for the day."""

from collections.abc import Callable

from actors import Address
from vulnhunt.agents.interface import AgentFailed
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.bank import BankMessage
from vulnhunt.audit.postings import Spend
from vulnhunt.formats.run import Usage


class Allowance:
    """A request's worst case is stored as spent before it is sent, so a killed process has paid for it."""

    def __init__(
        self, bank: Address[BankMessage], budget: int | None, max_cost_usd: float | None, now: Callable[[], str]
    ) -> None:
        self._bank, self._budget, self._now = bank, budget, now
        self._max_microusd = None if max_cost_usd is None else round(max_cost_usd * 1e6)
        self._charged, self._held_microusd, self._day = Usage(), 0, ""
        self.agents = 0

    @property
    def usage(self) -> Usage:
        return self._charged + Usage(cost_microusd=self._held_microusd, estimated=bool(self._held_microusd))

    def draw(self, role: str, *, followers: int = 0) -> str:
        """An agent's id. Raises `AgentFailed` unless the budget also funds those that must follow it."""
        if self._budget is not None and self.agents + 1 + followers > self._budget:
            whom = f"a {role}{' and its check' * bool(followers)}"
            raise AgentFailed(
                "cost_ceiling", f"the budget of {self._budget}, with {self.agents} spent, cannot fund {whom}"
            )
        self.agents += 1
        return f"{role}-{self.agents}"

    async def hold(self, worst_microusd: int) -> None:
        spent, day = self.usage.cost_microusd, self._now()[:10]
        could = f"the next request could cost ${worst_microusd / 1e6:.2f}"
        if self._max_microusd is not None and spent + worst_microusd > self._max_microusd:
            raise AgentFailed("cost_ceiling", f"${spent / 1e6:.2f} is spent and {could}, which would pass --max-cost")
        ahead = Spend(day=day, microusd=worst_microusd, ahead=True)
        if worst_microusd and not await self._bank.ask(ahead, timeout_s=ANSWER_S):
            raise AgentFailed("cost_ceiling", f"{could}, which would pass the daily ceiling")
        self._charged, self._held_microusd, self._day = self.usage, worst_microusd, day

    async def charge(self, usage: Usage) -> None:
        more = usage.cost_microusd - self._held_microusd
        self._charged, self._held_microusd = self._charged + usage, 0
        if more:
            await self._bank.ask(Spend(day=self._day, microusd=more, ahead=False), timeout_s=ANSWER_S)
