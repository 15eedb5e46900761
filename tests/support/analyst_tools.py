"""Tools for the built-in analyst alone, over a real snapshot and a real sandbox, and leads that a test dictates."""

import re
import secrets
import sys
import sysconfig
from contextlib import asynccontextmanager
from importlib.metadata import distributions
from pathlib import Path

import anyio
import msgspec
from msgspec.structs import replace

from actors import Address
from sandbox.broker import Broker
from sandbox.docker.engine import DockerEngine
from sandbox.interface import Execute, Lease, Prepare, Release, Replay, Write
from sandbox.settings import Settings
from vulnhunt.agents.interface import ToolError
from vulnhunt.agents.serving import Serving
from vulnhunt.analyst.interface import Input, Lead, Place, Sink
from vulnhunt.analyst.start.drafts import Drafter
from vulnhunt.analyst.start.finding import Finder
from vulnhunt.method.contract import proof
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.contract.schemas import decode_within_limits
from vulnhunt.method.contract.submissions import Confirm, Validation
from vulnhunt.method.target.classes import INJECTION
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot


async def source_of(folder, files):
    for path, text in files.items():
        (folder / "target" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "target" / path).write_text(text)
    await take_snapshot(str(folder / "target"), folder / "snapshot")
    return await open_source(folder / "snapshot")


async def lead_at(source, name, kind="sql", given=("query", "q"), others=(), entry=None, **changes):
    """A lead, true or not, from the entry point `name` to the line that ends in the comment `name`."""
    [hit] = await source.search(rf"#\s{re.escape(name)}( #}})?$", "", 2)
    [start] = [each for each in source.survey.entry_points if (entry or name) in each.symbol.split(".")]
    place = Place(hit.path, hit.line, "The input is used here.")
    lead = Lead(
        rule=f"python.{kind}",
        attack_class=INJECTION,
        cwe=89,
        title=f"Injection in {name}",
        description="Input reaches a sink.",
        attacker="Any client.",
        affected="Every user.",
        root_cause=place,
        trace=(Place(start.range.path, start.range.first, "The input arrives."), place),
        intended="Input stays data.",
        fix="Pass it as data.",
        regression="A quote stays a quote.",
        severity="critical",
        language="python",
        entry_point=start,
        sink=Sink(kind=kind, file=hit.path, line=hit.line, last_line=hit.line, call=""),
        input=Input(*given),
        other_inputs=tuple(Input(*each) for each in others),
    )
    return replace(lead, **changes)


class AnalystTools(Serving):
    """Records what is served and submitted, and replays a confirmation as an audit would."""

    def __init__(self, source, sandbox=None, **briefing):
        super().__init__(source)
        self.submitted, self.receipts, self.runs = [], (), 0
        self.broker, self.lease, toolchain = sandbox or (None, None, None)
        self.briefing = Briefing(**{"toolchain": toolchain, **briefing})

    async def write_scratch(self, file):
        await self.broker.ask(Write(self.lease, file), timeout_s=120)

    async def run(self, command, keep=()):
        self.runs += 1
        return self.runs, await self.broker.ask(Execute(lease=self.lease, argv=("sh", "-c", command)), timeout_s=120)

    async def start(self, entry):
        """Find the way to start its application once, as an audit does."""
        briefing = self.briefing
        name = entry.kind == "http" and await Drafter(self.source, briefing.start).application(entry)
        if name and all(each.application != name for each in briefing.startups):
            found = await Finder(self.source, briefing.toolchain, self, briefing.start).find(name)
            self.briefing = replace(briefing, startups=(*briefing.startups, found))

    async def replay(self, reproduction, traced, watch=None):
        trials = proof.trials(reproduction, traced)
        request = Replay(lease=self.lease, snapshot="test", reproduction=reproduction, trials=trials, watch=watch)
        self.receipts = await self.broker.ask(request, timeout_s=240)
        return proof.shortfalls(self.receipts)

    async def submit(self, submission):
        # Decoding is what enforces the schema's limits.
        submission = decode_within_limits(msgspec.json.encode(submission), type(submission))
        if isinstance(submission, Validation) and isinstance(submission.result, Confirm):
            traced = {each.path for each in self.served.ranges()}
            if failed := await self.replay(submission.result.reproduction, traced):
                raise ToolError("; ".join(failed))
        self.submitted.append(submission)


class _WithFrameworks(DockerEngine):
    """The host's toolchain with this interpreter and its packages, as `sandbox build` would supply a target's."""

    async def environment(self, name, target=None):
        environment = await super().environment(name, target)
        mounts = {
            **{inside: outside for outside, inside in environment.mounts},
            "/opt/python/bin/python3": str(Path(sys.executable).resolve()),
            "/opt/python/lib": f"{sys.base_prefix}/lib",
            "/opt/packages": sysconfig.get_path("purelib"),
        }
        env = {**dict(environment.env), "LD_LIBRARY_PATH": "/opt/python/lib", "PYTHONPATH": "/opt/packages"}
        return replace(
            environment,
            toolchain=replace(
                environment.toolchain, packages=tuple((each.name, each.version) for each in distributions())
            ),
            mounts=tuple((outside, inside) for inside, outside in mounts.items()),
            env=tuple(env.items()),
        )


@asynccontextmanager
async def sandbox_for(source, state):
    owner = f"test-{secrets.token_hex(6)}"
    broker = Broker(state, owner=owner, engine=_WithFrameworks(state, Settings(), owner))
    address = Address("broker", capacity=16)
    async with address.open() as inbox, anyio.create_task_group() as tasks:
        tasks.start_soon(broker, inbox)
        toolchain = await address.ask(Prepare(target=str(source.root)), timeout_s=240)
        lease = Lease(id=owner, group=owner, target=str(source.root), toolchain=toolchain.name)
        yield address, lease, toolchain
        await address.ask(Release(lease), timeout_s=60)
        tasks.cancel_scope.cancel()
