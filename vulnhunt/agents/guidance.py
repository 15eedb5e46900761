"""Guidance: one question about a target, answered with read-only tools. No run, ledger or file comes of it."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from actors import Address
from sandbox.interface import Execution, File
from vulnhunt.agents.conversation import Conversation, Prefix
from vulnhunt.agents.interface import AgentFailed, ToolError
from vulnhunt.agents.limits import AgentLimits, fitted
from vulnhunt.agents.openings import Opening
from vulnhunt.agents.serving import Serving
from vulnhunt.agents.texts import render
from vulnhunt.agents.toolset import offered
from vulnhunt.formats.records import Closed
from vulnhunt.formats.run import Usage
from vulnhunt.formats.terms import is_prose
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.contract.schemas import Line, Prose
from vulnhunt.method.contract.submissions import Cite, Submission
from vulnhunt.method.target.masking import Masker
from vulnhunt.models.interface import GatewayMessage, Model
from vulnhunt.source.interface import Source

_CODE_CHARS_MAX = 200
_READ_ONLY = "Guidance has read-only tools, and takes no audit result."


class _Answer(Closed, frozen=True):
    answer: Prose
    citations: Annotated[tuple[Cite, ...], Meta(max_length=30)] = ()
    not_checked: Annotated[tuple[Line, ...], Meta(max_length=10)] = ()


class Citation(Struct, frozen=True, kw_only=True):
    file: str
    line: int
    code: str  # from the snapshot, not from the model
    description: str


class Guidance(Struct, frozen=True, kw_only=True):
    """Secrets are masked in all of it."""

    answer: str
    citations: tuple[Citation, ...]
    not_checked: tuple[str, ...]
    files_read: int  # wholly or in part
    files: int
    usage: Usage


class _ReadOnlyTools(Serving):
    """The `Tools` of an agent that has no ticket: it can read, and spend up to a ceiling."""

    def __init__(
        self, source: Source, briefing: Briefing, masker: Masker, ceiling: int | None, watch: Callable[[str], None]
    ) -> None:
        super().__init__(source)
        self.briefing = briefing
        self.usage = Usage()
        self.guidance: Guidance | None = None
        self._masker = masker
        self._ceiling = ceiling
        self._watch = watch

    async def write_scratch(self, file: File) -> None:
        raise ToolError(_READ_ONLY)

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]:
        raise ToolError(_READ_ONLY)

    async def submit(self, submission: Submission) -> None:
        raise ToolError(_READ_ONLY)

    async def hold(self, worst_microusd: int) -> None:
        if self._ceiling is not None and self.usage.cost_microusd + worst_microusd > self._ceiling:
            spent, worst = self.usage.cost_microusd / 1e6, worst_microusd / 1e6
            why = f"${spent:.2f} is spent and the next request could cost ${worst:.2f}, which would pass --max-cost"
            raise AgentFailed("cost_ceiling", why)

    async def charge(self, usage: Usage) -> None:
        self.usage += usage

    def record(self, speaker: str, text: str) -> None:
        if speaker == "model" and text.startswith(("read_file ", "search ", "outline ", "list_files ")):
            self._watch(self._masker.text(text))

    async def accept(self, given: _Answer) -> None:
        if not is_prose(given.answer):
            raise ToolError("answer is blank.")
        self.guidance = Guidance(
            answer=self._masker.text(given.answer),
            citations=tuple([await self._citation(cite) for cite in given.citations]),
            not_checked=tuple(map(self._masker.text, given.not_checked)),
            files_read=len({each.path for each in self.served.ranges()}.union(self.pieces.paths)),
            files=len(self.source.files),
            usage=self.usage,
        )

    async def _citation(self, cite: Cite) -> Citation:
        whole = self.served.has(cite.file, cite.line)
        if not (spans := [(0, None)] if whole else self.pieces.of(cite.file, cite.line)):
            raise ToolError(f"You were not shown {cite.file}:{cite.line}. Read it first, or leave it out.")
        line = (await self.source.lines(cite.file))[cite.line - 1]
        quote = "".join(cite.quote.split())
        if not quote or not any(quote in "".join(line[start:end].split()) for start, end in spans):
            raise ToolError(f"{cite.file}:{cite.line}, as you saw it, does not hold the quote {cite.quote[:80]!r}.")
        code = self._masker.text(line if whole else cite.quote).strip()[:_CODE_CHARS_MAX]
        return Citation(file=cite.file, line=cite.line, code=code, description=self._masker.text(cite.description))


async def guide(
    question: str,
    source: Source,
    model: Model,
    gateway: Address[GatewayMessage],
    limits: AgentLimits,
    facts: tuple[tuple[str, str], ...],
    ceiling_microusd: int | None,
    watch: Callable[[str], None],
) -> Guidance:
    """Raises `AgentFailed`. `watch` is told of each tool call."""
    secrets = source.survey.secrets
    lines = {each.path: await source.lines(each.path) for each in secrets}
    masker = Masker.among(source.files).with_secrets(secrets, lines)
    tools = _ReadOnlyTools(source, Briefing(facts=facts), masker, ceiling_microusd, watch)
    system = (render("guide", sandbox=False, limits=limits), render("briefing", it=tools.briefing, role="guide"))
    prefix = Prefix(tools=offered(_Answer, runs=False), system=system, result=_Answer, runs=False)
    try:
        conversation = Conversation(fitted(model), gateway, limits, tools, prefix)
        opening = await Opening(tools, conversation.reader, conversation.free_bytes).question(question)
        await conversation.run(opening, tools.accept)
    except AgentFailed as failure:
        raise AgentFailed(failure.kind, masker.text(str(failure))) from None
    assert tools.guidance is not None
    return tools.guidance
