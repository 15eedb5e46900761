"""The conversations of `vulnhunt fix`. A fixer writes a patch, and a challenger, who sees only its diff, attacks it."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from actors import Address
from sandbox.interface import File, Line, Receipt, Reproduction
from vulnhunt.agents.conversation import Conversation, Prefix
from vulnhunt.agents.interface import Tools
from vulnhunt.agents.limits import AgentLimits, fitted
from vulnhunt.agents.texts import render
from vulnhunt.agents.toolset import Extra, offered
from vulnhunt.formats.project import Tests
from vulnhunt.formats.records import Confirmed
from vulnhunt.formats.start import STARTING_FOLDER
from vulnhunt.method.contract.fixing import ATTACKS_MIN, USES_MIN, Challenge, Proposal
from vulnhunt.method.target.survey import Range
from vulnhunt.models.interface import GatewayMessage, Model
from vulnhunt.models.pricing import size

_WHOLE_LINES_MAX = 250
_SOURCE_BYTES = 60_000
_FILE_CHARS, _OUTPUT_CHARS = 8000, 1500


class Brief(Struct, frozen=True, kw_only=True):
    role: Literal["fixer", "challenger"]
    record: Confirmed
    facts: tuple[tuple[str, str], ...]
    lines: tuple[Line, ...]  # where to begin reading, in the source that this agent has
    reproduction: Reproduction
    is_analysts: bool
    receipts: tuple[Receipt, ...]  # of its two inputs, on the source that this agent has
    benign_was_refused: bool = False
    tests: Tests | None = None
    refused: tuple[tuple[str, str], ...] = ()  # earlier patches, each with why
    diff: str = ""


def ends(text: str, chars_max: int = _OUTPUT_CHARS) -> str:
    half = chars_max // 2
    return (
        text.strip() if len(text) <= chars_max else f"{text[:half]}\n[{len(text) - 2 * half} left out]\n{text[-half:]}"
    )


async def converse(
    brief: Brief,
    model: Model,
    gateway: Address[GatewayMessage],
    limits: AgentLimits,
    tools: Tools,
    accept: Callable[[Any], Awaitable[None]],
    extras: Mapping[str, Extra],
) -> None:
    """Returns once `accept` has taken a result, or raises `AgentFailed`."""
    result = Proposal if brief.role == "fixer" else Challenge
    system = (
        render(brief.role, limits=limits, attacks_min=ATTACKS_MIN, uses_min=USES_MIN),
        render("briefing", it=tools.briefing, role="verifier", packages_max=100),
    )
    shapes = tuple((name, each.shape) for name, each in extras.items())
    prefix = Prefix(tools=offered(result, True, shapes), system=system, result=result, runs=True)
    conversation = Conversation(fitted(model), gateway, limits, tools, prefix, extras)
    own = (each for each in brief.reproduction.files if not (brief.is_analysts or re.match(STARTING_FOLDER, each.path)))
    files = [File(each.path, ends(each.content, _FILE_CHARS)) for each in own]
    head = render("patch", it=brief, files=files, ends=ends)
    room = min(_SOURCE_BYTES, (conversation.free_bytes - size(head)) // 2)
    text = await conversation.reader.hand(_choices(brief.lines, tools), room)
    await conversation.run(f"{head}\n\n{render('source', text=text, remaining='')}", accept)


def _choices(lines: Sequence[Line], tools: Tools) -> list[list[Range]]:
    def around(reach: int) -> list[Range]:
        return [Range(each.file, each.line - reach, each.line + reach) for each in lines]

    files = filter(None, (tools.source.files.get(each.file) for each in lines))
    tops = [Range(each.path, 1, each.lines if each.lines <= _WHOLE_LINES_MAX else 40) for each in files]
    return [[*tops, *around(40)], around(15), around(2)]
