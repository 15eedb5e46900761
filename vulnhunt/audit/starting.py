"""Finding the way to start each application once, just before the first agent needs it. It takes no ticket."""

from collections.abc import Iterator

from msgspec.structs import replace

from actors import Address
from actors.tasks import for_each
from sandbox.interface import BrokerMessage, File
from vulnhunt.agents.interface import ToolError
from vulnhunt.analyst.start.drafts import Drafter
from vulnhunt.analyst.start.finding import APPLICATIONS_MAX, Finder, applications
from vulnhunt.audit.agent_sandbox import AgentSandbox
from vulnhunt.audit.context import Context
from vulnhunt.formats.start import Start, Startup, problems
from vulnhunt.method.state.rows import View
from vulnhunt.method.target.lines import is_under
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import SourceError

_FOR_HUNTERS_MAX = 3
_AT_ONCE = 4


class _Sandbox(AgentSandbox):
    async def write_scratch(self, file: File) -> None:
        await self.write(file)


class Starter:
    def __init__(self, broker: Address[BrokerMessage]) -> None:
        self._broker = broker
        self._applications: dict[str, list[EntryPoint]] | None = None

    async def try_due(self, context: Context, view: View) -> tuple[Startup, ...]:
        """Empty if nothing is due. Each that is given back is then no longer due."""
        progress, toolchain = view.progress, view.progress.toolchain
        if not toolchain or not any(name.startswith("python") for name, _ in toolchain.tools):
            return ()
        known = {each.application: each for each in progress.startups}
        due = [name for name in await self._needed(context, view) if name not in known][: APPLICATIONS_MAX - len(known)]
        proposal = None if progress.phase == "reconnaissance" else next(_proposals(view), None)
        if proposal and not any(each.origin == "model" for each in known.values()):
            due += [name for name, each in known.items() if each.error][:1]

        async def try_one(name: str) -> Startup:
            sandbox = _Sandbox(context, f"start-{due.index(name)}", "verifier", self._broker)
            finder = Finder(context.source, toolchain, sandbox, context.briefing.start)
            try:
                if proposal and name in known:
                    found = await finder.prove(known[name], proposal)
                else:
                    found = await finder.find(name, context.admission.history.startups)
            except (ToolError, SourceError):  # each verifier then tries for itself, and reports what it meets
                found = (
                    replace(known[name], origin="model") if name in known else Startup(application=name, start=Start())
                )
            finally:
                await sandbox.close()
            return replace(found, error=context.masker.text(found.error), output=context.masker.text(found.output))

        return tuple(await for_each(due, try_one, at_once=_AT_ONCE))

    async def _needed(self, context: Context, view: View) -> list[str]:
        """A model's hunters may run any application in scope. Verifiers need those where a candidate's trace begins."""
        traces = (each.located.claim.trace for each in view.candidates if each.stage == "proposed")
        begins = [trace[0] for trace in traces if len(trace) > 1] if view.progress.phase == "validation" else []
        if not begins and not context.model:
            return []
        if self._applications is None:
            try:
                drafter = Drafter(context.source, context.briefing.start)
                self._applications = await applications(drafter, context.source.survey.entry_points)
            except SourceError:
                self._applications = {}
        scope, files = context.briefing.scope or ("",), {each.file for each in begins}
        in_scope, begun = [], []
        for name, entries in self._applications.items():
            if context.model and any(is_under(each.range.path, place) for each in entries for place in scope):
                in_scope.append(name)
            near = (each.range for each in entries if each.range.path in files)
            if any(lines.holds(each.file, each.line) for lines in near for each in begins):
                begun.append(name)
        return list(dict.fromkeys((*in_scope[:_FOR_HUNTERS_MAX], *begun)))


def _proposals(view: View) -> Iterator[Start]:
    for said in (ticket.recon.start for ticket in view.with_reused if ticket.recon and ticket.recon.start):
        env = dict(each.partition("=")[::2] for each in said.variables)
        folder = "" if said.folder == "." else said.folder
        start = Start(folder=folder, services=said.services, env=env, setup=said.setup, command=said.serve)
        if not any(problems(start)):
            yield start
