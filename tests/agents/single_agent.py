"""One agent at work: a real snapshot, gateway and loopback server, and tools that record what they were asked."""

from contextlib import asynccontextmanager

from actors import Supervisor
from bench.model_server import Answer, Call, ModelServer
from vulnhunt.agents.interface import AgentFailed, ToolError
from vulnhunt.agents.library import load_library
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.agents.loop import ModelAgent
from vulnhunt.method.contract import evidence
from vulnhunt.method.contract.assignments import Briefing, HuntUnits, UnitBrief
from vulnhunt.method.target import classes
from vulnhunt.method.target.lines import Lines, Pieces
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Range
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import Model
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

APP = """\
import sqlite3

from flask import Flask, request

import store

app = Flask(__name__)


@app.get("/notes")
def notes():
    return store.find(request.args["q"])
"""
STORE = """\
import sqlite3


class Store:
    def find(self, words):
        return sqlite3.connect(":memory:").execute(f"SELECT 1 WHERE 'a' = '{words}'").fetchall()


def find(words):
    return Store().find(words)
"""


async def source_of(folder, files):
    for path, text in files.items():
        (folder / "target" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "target" / path).write_bytes(text if isinstance(text, bytes) else text.encode())
    await take_snapshot(str(folder / "target"), folder / "run-7")
    return await open_source(folder / "run-7")


def unit(handle, *ranges, attack_class=classes.INJECTION, **more):
    ranges = tuple(Range(*each) for each in ranges)
    surface = more.pop("surface", ranges[0].path)
    return UnitBrief(
        handle=handle, surface=surface, boundary="network", attack_class=attack_class, ranges=ranges, **more
    )


HUNT = HuntUnits(units=(unit("u1", ("app.py", 10, 12)), unit("u2", ("store.py", 1, 10))))


class Recorder:
    """`Tools` with the real Evidence rules and no keeper behind them."""

    def __init__(self, source, assignment=HUNT, briefing=None):
        self.source, self.assignment, self.briefing = source, assignment, briefing or Briefing(no_sandbox="no engine")
        self.served, self.pieces = Lines(), Pieces()
        self.money, self.transcript, self.submitted = [], [], []
        self.accepted = self.failure = None

    async def read(self, lines):
        self.served.add(lines)
        return (await self.source.lines(lines.path))[lines.first - 1 : lines.last]

    async def submit(self, submission):
        self.submitted.append(submission)
        witness = evidence.Witness(
            files=self.source.files,
            served=self.served,
            pieces=self.pieces,
            text={each.path: await self.source.lines(each.path) for each in self.served.ranges()},
            runs=0,
            facts=dict(self.briefing.facts),
            masker=Masker(),
            no_sandbox=self.briefing.no_sandbox,
        )
        if problems := list(evidence.problems(self.assignment, submission, witness)):
            raise ToolError(" ".join(problems))
        self.accepted = submission

    async def hold(self, worst_microusd):
        self.money.append(worst_microusd)

    async def charge(self, usage):
        self.money.append(usage)

    def record(self, speaker, text):
        self.transcript.append((speaker, text))


@asynccontextmanager
async def served_agent(script, limits=None, protocol="compatible", **settings):
    with ModelServer(script) as server:
        async with Supervisor() as supervisor:
            gateway = supervisor.spawn("gateway", Gateway(wait_for_credit=False), capacity=16)
            model = Model(protocol=protocol, url=server.url, **{"model": "m"} | settings)
            yield ModelAgent(model, gateway, load_library(), limits or AgentLimits()), server


async def run_agent(tools, script, limits=None, **settings):
    """Let one agent work to its end. Gives the requests that the server saw."""
    async with served_agent(script, limits, **settings) as (agent, server):
        try:
            await agent.work(tools.assignment, tools)
        except AgentFailed as failure:
            tools.failure = failure
    return server.requests


def calling(name, **arguments):
    return Answer(calls=[Call(name, arguments)])


def first(*answers, then):
    """A script that gives `answers`, and leaves the rest to the script `then`."""
    left = list(answers)
    return lambda request: left.pop(0) if left else then(request)
