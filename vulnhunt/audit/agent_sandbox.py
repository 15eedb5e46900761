"""One agent's sandbox: its commands, what they left, and the replay of its reproduction."""

import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import anyio

from actors import ActorError, Address
from actors.mailbox import Asks
from sandbox import interface as sandbox
from sandbox.interface import BrokerMessage, Execution, File, Lease, Receipt, Reproduction, SandboxError
from vulnhunt.agents.interface import ToolError
from vulnhunt.analyst.proof.bundle import files_for
from vulnhunt.audit.context import Context
from vulnhunt.formats.run import Role
from vulnhunt.formats.terms import is_path
from vulnhunt.method.contract import proof
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.state.events import Artifact, run_artifact
from vulnhunt.method.target.masking import Masker

R = TypeVar("R")

_RELEASE_S = 30.0


class AgentSandbox:
    def __init__(self, context: Context, agent_id: str, role: Role, broker: Address[BrokerMessage]) -> None:
        self._context = context
        self._agent_id = agent_id
        self._role = role
        self._broker = broker
        self._staging = context.source.root.parent / "staging" / agent_id
        self._runs: list[tuple[str, Execution, dict[str, bytes]]] = []
        self._written: dict[str, str] = {}
        self._used = self._staged = False
        self._given: set[File] = set()
        self.fault = ""

    @property
    def runs(self) -> int:
        return len(self._runs)

    def _lease(self) -> Lease:
        briefing = self._context.briefing
        if briefing.toolchain is None:
            raise ToolError(f"This run has no sandbox: {briefing.no_sandbox}")
        return Lease(
            id=f"{self._context.run_id}.{self._agent_id}",
            group=self._context.run_id,
            target=str(self._context.source.root),
            toolchain=briefing.toolchain.name,
            urgent=self._role != "hunter",
            artifacts=str(self._staging),
        )

    def _own_lease(self) -> Lease:
        if self._role not in ("hunter", "verifier"):
            raise ToolError("Your role is read-only.")
        lease, self._used = self._lease(), True
        return lease

    async def _ask(self, request: Asks[BrokerMessage, R]) -> R:
        try:
            # No deadline: this waits for a turn among all audits, and the broker bounds each command.
            answer = await self._broker.ask(request, timeout_s=math.inf)
        except (SandboxError, ActorError) as error:
            self.fault, self._given = str(error), set()  # its scratch may be lost
            raise ToolError(f"The sandbox failed: {error}") from error
        self.fault = ""
        return answer

    async def write(self, file: File) -> None:
        await self._ask(sandbox.Write(self._own_lease(), file))
        self._written[file.path] = file.content

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]:
        if not all(map(is_path, keep)):
            raise ToolError("`keep` takes plain relative paths under /scratch.")
        self._staged |= bool(keep)
        for file in files_for(command, self._context.briefing.startups):
            if file not in self._given:
                await self.write(file)
                self._given.add(file)
        execution = await self._ask(sandbox.Execute(lease=self._own_lease(), argv=("sh", "-c", command), keep=keep))
        kept = {each.path: await anyio.Path(self._staging, each.path).read_bytes() for each in execution.promoted}
        # A hunter's command means little to a verifier without the script that it names.
        named = (path for path in self._written if self._role == "hunter" and is_path(path) and path in command)
        scripts = {path: self._written[path].encode(errors="replace") for path in named}
        self._runs.append((command, execution, scripts | kept))
        return len(self._runs), execution

    async def replay(self, reproduction: Reproduction, claim: Claim) -> tuple[Receipt, ...]:
        snapshot = self._context.source.manifest.source_ref.snapshot
        trials = proof.trials(reproduction, (cite.file for cite in claim.traced))
        replay = sandbox.Replay(
            lease=self._lease(), snapshot=snapshot, reproduction=reproduction, trials=trials, watch=proof.watch(claim)
        )
        return await self._ask(replay)

    def artifacts(self, numbers: Iterable[int], masker: Masker) -> Iterator[Artifact]:
        """What these runs printed, and the files that were kept of them."""
        for number in sorted(set(numbers)):
            command, execution, kept = self._runs[number - 1]
            path = run_artifact(self._agent_id, number)
            head = f"$ {command}\n[{execution.ending}, status {execution.exit_status}]\n".encode()
            contents = {path: head + execution.stdout + execution.stderr}
            contents |= {f"{path.removesuffix('.txt')}/{name}": content for name, content in kept.items()}
            for name, content in contents.items():
                masked = masker.text(content.decode(errors="surrogateescape"))
                yield Artifact(name, masked.encode(errors="surrogateescape"))

    async def close(self) -> None:
        with anyio.move_on_after(_RELEASE_S, shield=True):
            if self._used:
                # A broker that crashed or stopped has removed its containers itself.
                with suppress(SandboxError, ActorError):
                    await self._broker.ask(sandbox.Release(self._lease()), timeout_s=_RELEASE_S)
            if self._staged:
                await anyio.to_thread.run_sync(lambda: shutil.rmtree(self._staging, ignore_errors=True))
