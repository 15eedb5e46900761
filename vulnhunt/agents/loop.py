"""The agent that a model drives. Every role is the same conversation with another prefix, opening and result."""

import functools
from collections.abc import Sequence

from actors import Address
from vulnhunt.agents import limits as sizing
from vulnhunt.agents.conversation import Conversation, Prefix
from vulnhunt.agents.interface import Tools
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.agents.openings import Opening
from vulnhunt.agents.texts import phrase, render
from vulnhunt.agents.toolset import offered
from vulnhunt.formats.run import Role
from vulnhunt.method.contract import assignments, submissions
from vulnhunt.method.contract.assignments import Assignment, Briefing, HuntUnits, Reconnoitre, UnitBrief
from vulnhunt.method.contract.submissions import Reject, Suspect, Uphold
from vulnhunt.method.target.classes import Library
from vulnhunt.models.interface import GatewayMessage, Model, Prompt, UserTurn
from vulnhunt.source.interface import Source

_ROOMY_TOKENS = 40_000  # from here on, the prefix can afford text that only some agents of a role will need
_PACKAGES_MAX = 300

_ROLES: dict[type, tuple[Role, type]] = {
    assignments.Reconnoitre: ("recon", submissions.Recon),
    assignments.HuntUnits: ("hunter", submissions.Hunt),
    assignments.Criticise: ("critic", submissions.Critique),
    assignments.Validate: ("verifier", submissions.Validation),
    assignments.ReviewRecord: ("reviewer", submissions.Review),
}


class _SourceOnlyValidation(submissions.Validation, frozen=True):
    result: Suspect | Reject


class _SourceOnlyReview(submissions.Review, frozen=True):
    result: Uphold | Suspect | Reject


# With no sandbox nothing can be confirmed, so the schema does not offer it.
_SOURCE_ONLY: dict[Role, type] = {"verifier": _SourceOnlyValidation, "reviewer": _SourceOnlyReview}


def tool_trial() -> Prompt:
    """A verifier's tools, whose schemas are the hardest. Only the schema says which fields are wanted."""
    ask = UserTurn(text=phrase("trial", "ask"))
    return Prompt(tools=offered(submissions.Validation, True), system=(phrase("trial", "system"),), turns=(ask,))


class ModelAgent:
    def __init__(self, model: Model, gateway: Address[GatewayMessage], library: Library, limits: AgentLimits) -> None:
        self._model = sizing.fitted(model)
        self._gateway = gateway
        self._library = library
        self._limits = limits
        self._roomy = sizing.room_tokens(self._model) >= _ROOMY_TOKENS
        self._shared = library.domains[0].classes if self._roomy else ()
        self._unshared = {key: each for key, each in library.classes.items() if each not in self._shared}
        self._prefixes: dict[tuple[type, bool], tuple[Briefing, Prefix]] = {}
        self._instructions = functools.cache(self._render_instructions)
        self.capacity = sizing.capacity(self._model, limits, self._prefix(HuntUnits, Briefing()).tokens)

    async def declines(self, source: Source, units: Sequence[UnitBrief]) -> dict[str, str]:
        return {}

    async def failed_on(self, source: Source) -> dict[str, str]:
        return {}

    async def work(self, assignment: Assignment, tools: Tools) -> None:
        # The companion class names are half of a prompt. For a diff, only the agent that plans surfaces needs them.
        is_lean = not (isinstance(assignment, Reconnoitre) and assignment.topic in ("surfaces", "focus"))
        prefix = self._prefix(type(assignment), tools.briefing, lean=is_lean and bool(tools.source.manifest.diff))
        conversation = Conversation(self._model, self._gateway, self._limits, tools, prefix)
        opening = Opening(tools, conversation.reader, conversation.free_bytes)
        shared = await opening.shared(assignment)
        await conversation.run(await opening.of(assignment, self._library, self._unshared), tools.submit, shared)

    def _prefix(self, kind: type, briefing: Briefing, *, lean: bool = False) -> Prefix:
        known = self._prefixes.get((kind, lean))
        if known and known[0] == briefing:
            return known[1]
        role, result = _ROLES[kind]
        sandbox = briefing.toolchain is not None
        runs = sandbox and role in ("hunter", "verifier")
        # The first block is the same in every run, the second within one.
        instructions = self._instructions(role, sandbox, lean)
        facts = render("briefing", it=briefing, role=role, packages_max=_PACKAGES_MAX if self._roomy else 30)
        shown = result if sandbox else _SOURCE_ONLY.get(role, result)
        prefix = Prefix(tools=offered(shown, runs), system=(instructions, facts), result=result, runs=runs)
        self._prefixes[kind, lean] = (briefing, prefix)
        return prefix

    def _render_instructions(self, role: Role, sandbox: bool, lean: bool) -> str:
        sizes = {"roomy": self._roomy, "lean": lean, "limits": self._limits}
        return render(role, sandbox=sandbox, library=self._library, classes=self._shared, **sizes)
