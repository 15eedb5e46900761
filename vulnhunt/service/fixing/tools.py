"""The `Tools` of a fixer or a challenger: one source to read, a sandbox on it, and an allowance."""

from contextlib import suppress

import anyio

from actors import ActorError
from sandbox.interface import Execute, Execution, File, Release, SandboxError, Write
from vulnhunt.agents.interface import ToolError
from vulnhunt.agents.serving import Serving
from vulnhunt.analyst.proof.bundle import files_for
from vulnhunt.audit.allowance import Allowance
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.contract.submissions import Submission
from vulnhunt.service.fixing.trials import Runner
from vulnhunt.service.replays import REPLAY_S

_RELEASE_S = 30.0


class PatchingTools(Serving):
    def __init__(self, runner: Runner, briefing: Briefing, allowance: Allowance) -> None:
        super().__init__(runner.source)
        self.briefing = briefing
        self.hold, self.charge = allowance.hold, allowance.charge
        self.transcript: list[str] = []
        self._broker, self._lease = runner.broker, runner.lease()
        self._runs = 0

    async def write_scratch(self, file: File) -> None:
        await self._broker.ask(Write(self._lease, file), timeout_s=REPLAY_S)

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]:
        """Nothing is kept, since only trials are evidence here."""
        for file in files_for(command, self.briefing.startups):
            await self.write_scratch(file)
        execution = await self._broker.ask(Execute(lease=self._lease, argv=("sh", "-c", command)), timeout_s=REPLAY_S)
        self._runs += 1
        return self._runs, execution

    async def submit(self, submission: Submission) -> None:
        raise ToolError("This role takes no audit result.")

    def record(self, speaker: str, text: str) -> None:
        self.transcript.append(f"--- {speaker}\n{text}\n")

    async def close(self) -> None:
        with anyio.move_on_after(_RELEASE_S, shield=True), suppress(SandboxError, ActorError):
            await self._broker.ask(Release(self._lease), timeout_s=_RELEASE_S)
