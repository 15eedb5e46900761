"""mypy rejects exactly the marked lines."""

import re
from pathlib import Path

import mypy.api
import pytest

PROGRAM = """\
from typing import assert_never, assert_type

from actors import Inbox
from vulnhunt.audit.asking import insist
from vulnhunt.audit.bank import Draw
from vulnhunt.audit.conductor import Wiring
from vulnhunt.audit.fleet import Begin
from vulnhunt.audit.messages import Read
from vulnhunt.audit.pools import Drain, Load, PoolMessage, ReadLoad
from vulnhunt.audit.postings import Apply
from vulnhunt.method.state.rows import View
from vulnhunt.models.interface import States


async def asking(to: Wiring, apply: Apply, draw: Draw) -> None:
    assert_type(await to.keeper.ask(Read("run"), timeout_s=1), View)
    assert_type(await insist(to.bank, draw), str)
    await to.keeper.ask(States(), timeout_s=1)  # rejected: the gateway's question
    await insist(to.hunters, draw)  # rejected
    await to.bank.tell(Begin("run"))  # rejected
    await to.keeper.ask(apply, timeout_s=1)  # rejected: money moves only through the bank
    wrong: int = await to.bank.ask(draw, timeout_s=1)  # rejected


async def text() -> str:
    return ""


async def answering(inbox: Inbox[PoolMessage]) -> None:
    async for letter in inbox:
        match message := letter.message:
            case ReadLoad():
                letter.reply(message).answer(Load(0, 0))
                letter.reply(message).answer(0)  # rejected
            case Drain():
                inbox.start(letter.reply(message), text)  # rejected
            case _:
                assert_never(message)  # rejected: one kind is not handled
"""


@pytest.mark.slow
def test_a_request_to_the_wrong_actor_a_wrong_answer_and_a_missing_case_do_not_pass(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    said, _, status = mypy.api.run(["--strict", "--config-file=", "--command", PROGRAM])
    rejected = {int(line) for line in re.findall(r"^<string>:(\d+): error", said, re.MULTILINE)}
    marked = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if "# rejected" in line}
    assert (status, rejected) == (1, marked), said
