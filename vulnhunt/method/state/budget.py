"""Who may be paid for, in invocations and in money. Checking is funded before hunting."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.formats.run import Profile, Reason, Role

RECON_AGENTS = 4
DEFAULT_BUDGET = 40
# Few enough that hunters not yet started can still give way to the candidates of those that finish.
HUNTERS_AT_ONCE = 8
VALIDATION_PERCENT = 30
HUNTERS_MONEY_PERCENT = 60


class Stop(Struct, frozen=True):
    """Why some work was not done."""

    reason: Reason
    detail: str


class Reserves(Struct, frozen=True):
    critics: int = 0
    validation: int = 0


class Account(Struct, frozen=True, kw_only=True):
    """All that a decision to pay depends on."""

    profile: Profile
    budget: int | None
    spent: int = 0
    reserves: Reserves = Reserves()
    recon_unstarted: int = RECON_AGENTS
    waiting: int = 0  # candidates that no verifier has begun
    set_aside: int = 0  # record checks that are promised to candidates already begun
    max_cost_microusd: int | None = None
    cost_microusd: int = 0
    held_microusd: int = 0
    recon_microusd: int = 0
    hunters_microusd: int = 0  # spent and held
    priced_out: tuple[Role, ...] = ()  # roles that have met the money ceiling
    model_lost: bool = False

    @property
    def balance(self) -> int:
        """With no budget, more than any run can use."""
        return 1 << 40 if self.budget is None else self.budget - self.spent


def critics(profile: Profile) -> int:
    return 1 if profile == "quick" else 2


def verifiers(profile: Profile) -> int:
    """For each candidate."""
    return 1 if profile == "quick" else 2


def _after_reconnaissance(profile: Profile) -> int:
    return critics(profile) + verifiers(profile) + 1


def gate(budget: int | None, profile: Profile) -> Stop | None:
    least = RECON_AGENTS + _after_reconnaissance(profile)
    if budget is None or budget >= least:
        return None
    advice = f"The least that would run in the {profile} profile is {least}."
    if budget < RECON_AGENTS + critics(profile) + 1:
        return Stop(
            "budget_cannot_fund_reconnaissance_and_reserves",
            f"A budget of {budget} cannot fund reconnaissance, critics and a verifier. {advice}",
        )
    return Stop(
        "budget_cannot_reserve_critics_and_validation",
        f"A budget of {budget} leaves nothing for a hunter once critics and verifiers are reserved. {advice}",
    )


def reserve(account: Account) -> Reserves:
    """What is put out of the hunters' reach before a wave."""
    if account.budget is None:
        return Reserves()
    each = verifiers(account.profile)
    known = account.waiting * each
    rest = account.balance - critics(account.profile) - known
    return Reserves(critics(account.profile), known + max(-(-rest * VALIDATION_PERCENT // 100), each))


def hunters_affordable(account: Account) -> int:
    """Within a wave the validation reserve grows with the candidates, and always has room for one more."""
    needed = (account.waiting + 1) * verifiers(account.profile)
    return max(0, account.balance - account.reserves.critics - max(account.reserves.validation, needed))


def candidates_affordable(account: Account) -> int:
    return max(0, account.balance - account.set_aside) // verifiers(account.profile)


def refusal(account: Account, role: Role, *, promised: bool) -> Reason | None:
    """Why this role gets no ticket now. `promised` is a first reconnaissance or a record check that was set aside."""
    if account.model_lost:
        return "model_unavailable"
    if role in account.priced_out:
        return "cost_ceiling_reached"
    reason: Reason
    match role:
        case "recon":
            reason = "budget_cannot_reserve_critics_and_validation"
            funded = promised or account.balance > account.recon_unstarted + _after_reconnaissance(account.profile)
        case "hunter":
            reason, funded = "budget_cannot_reserve_critics_and_validation", hunters_affordable(account) > 0
        case "critic":
            validation = max(account.reserves.validation, account.waiting * verifiers(account.profile))
            reason, funded = "critic_budget_exhausted", account.reserves.critics > 0 or account.balance > validation
        case "verifier":
            reason, funded = "validation_budget_exhausted", candidates_affordable(account) > 0
        case "reviewer":
            reason, funded = "validation_budget_exhausted", promised or account.balance > account.set_aside
    return None if funded and account.balance > 0 else reason


def may_hold(account: Account, role: Role, worst_microusd: int) -> Literal["now", "later", "never"]:
    """Whether a request's worst case fits under the money ceiling, or may once those in flight have come back."""
    if account.max_cost_microusd is None:
        return "now"
    room = account.max_cost_microusd - account.cost_microusd - account.held_microusd
    if role == "hunter":
        share = (account.max_cost_microusd - account.recon_microusd) * HUNTERS_MONEY_PERCENT // 100
        room = min(room, share - account.hunters_microusd)
    if worst_microusd <= room:
        return "now"
    return "later" if account.held_microusd else "never"


def least_budget(hunters: int, profile: Profile, carried: int = 0) -> int:
    """The smallest budget whose first wave can start this many hunters."""
    budget = RECON_AGENTS + critics(profile) + hunters + carried
    while first_wave(budget, profile, carried)[1] < hunters:
        budget += 1
    return budget


def automatic(hunters: int, profile: Profile, carried: int = 0) -> int:
    """For --budget auto: half as many hunters again for what agents add, two candidates each, and four waves more."""
    hunters += hunters // 2 + 2
    checking = critics(profile) + 4 * (profile != "quick") + (carried + 2 * hunters) * verifiers(profile)
    return RECON_AGENTS + hunters + checking


def first_wave(budget: int, profile: Profile, carried: int = 0) -> tuple[Reserves, int]:
    """The reserves after a reconnaissance with no repeats, and the hunters that they leave room for.

    `carried` counts the candidates that earlier runs bring.
    """
    account = Account(profile=profile, budget=budget, spent=RECON_AGENTS, waiting=carried)
    reserves = reserve(account)
    return reserves, hunters_affordable(replace(account, reserves=reserves))
