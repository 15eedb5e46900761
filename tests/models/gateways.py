"""A running gateway, and things to ask it."""

from contextlib import asynccontextmanager

import anyio
import trio.testing

from actors import Policy, Supervisor
from bench.model_server import ModelServer
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import Complete, Model, Preflight, Price, Prompt, States, Tool, UserTurn
from vulnhunt.models.transport import Response

READ = Tool("read_file", "Read a file.", b'{"type":"object","properties":{"path":{"type":"string"}}}')
PROMPT = Prompt(tools=(READ,), system=("The rules.", "The target."), turns=(UserTurn(text="Audit app.py."),))
REPLY = b'data: {"choices":[{"delta":{"content":"Hi."},"finish_reason":"stop"}]}\n\n'
PRICE = Price(input=3, output=15, cached_input=0.3)


class Client:
    def __init__(self, address, model):
        self.address, self.model = address, model

    async def complete(self, prompt=PROMPT, group="audit", model=None):
        return await self.address.ask(Complete(model=model or self.model, prompt=prompt, group=group), timeout_s=1e6)

    async def preflight(self):
        return await self.address.ask(Preflight(self.model), timeout_s=1e6)

    async def state(self):
        (state,) = await self.address.ask(States(), timeout_s=10)
        return state


@asynccontextmanager
async def gateway(model, *, wait_for_credit=False, transport=None):
    async with Supervisor() as supervisor:
        behaviour = Gateway(wait_for_credit=wait_for_credit, transport=transport)
        yield Client(supervisor.spawn("gateway", behaviour, capacity=64, policy=Policy(restarts_max=0)), model)


@asynccontextmanager
async def served(protocol, script, *, wait_for_credit=False, **settings):
    """A gateway and the loopback server behind it."""
    with ModelServer(script) as server:
        model = Model(protocol=protocol, model="m", url=server.url, **settings)
        async with gateway(model, wait_for_credit=wait_for_credit) as client:
            yield client, server


def in_order(*answers):
    """A script that gives these answers, and then the last one for ever."""
    left = list(answers)
    return lambda request: left.pop(0) if len(left) > 1 else left[0]


class Network:
    """`respond(now)` gives None for a reply that takes a second, an exception, or status, headers and body."""

    def __init__(self, respond=lambda now: None):
        self.respond = respond
        self.times, self.bodies = [], []
        self.open = self.open_max = 0

    @asynccontextmanager
    async def post(self, url, headers, body):
        self.times.append(anyio.current_time())
        self.bodies.append(body)
        self.open += 1
        self.open_max = max(self.open_max, self.open)
        try:
            outcome = self.respond(anyio.current_time())
            await anyio.sleep(0.01 if outcome else 1)
            if isinstance(outcome, Exception):
                raise outcome
            status, headers, body = outcome or (200, {}, REPLY)
            yield Response(status, headers, body if hasattr(body, "__aiter__") else once(body))
        finally:
            self.open -= 1

    async def aclose(self):
        pass


async def once(chunk):
    yield chunk


def on_a_virtual_clock(main):
    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
