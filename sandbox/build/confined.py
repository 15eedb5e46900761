"""The steps of a build that run a package's code, or a downloaded interpreter. They run in the sandbox, and block."""

import secrets
from contextlib import ExitStack
from importlib.resources import files
from pathlib import Path

from anyio.from_thread import start_blocking_portal
from msgspec.structs import asdict, replace

from actors import Policy, Supervisor
from sandbox.broker import Broker
from sandbox.interface import Execute, Execution, File, Lease, Limits, Prepare, Release, SandboxError, Write
from sandbox.settings import Settings

# Compiling needs more than a proof does. Where the operator's limit is higher, that applies.
LIMITS = Limits(
    memory_bytes=3 << 30, scratch_bytes=2 << 30, file_bytes=512 << 20, output_bytes=512 << 20, wall_clock_s=600.0
)
_PATIENCE_S = 600.0


class Confined:
    """No engine is needed until the first command."""

    def __init__(self, state: Path, settings: Settings, resources: ExitStack) -> None:
        limits = {name: max(value, getattr(settings.limits, name)) for name, value in asdict(LIMITS).items()}
        self._limits = Limits(**limits)
        broker = Broker(state, replace(settings, limits=self._limits), owner=secrets.token_hex(8))
        self._portal = portal = resources.enter_context(start_blocking_portal())
        entered = portal.wrap_async_context_manager(Supervisor())
        supervisor = entered.__enter__()
        resources.callback(entered.__exit__, None, None, None)
        self._broker = portal.call(
            lambda: supervisor.spawn("broker", broker, capacity=4, policy=Policy(restarts_max=0))
        )

    def prepare(self, toolchain: str) -> None:
        """Raises `SandboxError` if there is no sandbox to use."""
        self._portal.call(lambda: self._broker.ask(Prepare(target="/", toolchain=toolchain), timeout_s=_PATIENCE_S))

    def run(self, toolchain: str, target: Path, *argv: str, script: str | None = None) -> Execution:
        """Run `argv` in a clean sandbox. `script` names a file of `inside`, which is put in scratch first."""

        async def ask() -> Execution:
            lease = Lease(id=secrets.token_hex(8), group="build", target=str(target), toolchain=toolchain)
            try:
                if script:
                    text = files(__package__).joinpath("inside", script).read_text()
                    await self._broker.ask(Write(lease, File(script, text)), timeout_s=_PATIENCE_S)
                patience_s = self._limits.wall_clock_s + _PATIENCE_S
                return await self._broker.ask(Execute(lease=lease, argv=argv), timeout_s=patience_s)
            finally:
                await self._broker.ask(Release(lease), timeout_s=_PATIENCE_S)

        return self._portal.call(ask)

    def python(self, toolchain: str, target: Path, script: str, *arguments: str) -> bytes:
        """What the script prints. Raises `SandboxError`, with the likely cause, unless it succeeds."""
        done = self.run(toolchain, target, "python3", "-I", f"/scratch/{script}", *arguments, script=script)
        if done.exit_status != 0 or done.truncated:
            raise SandboxError(cause(done))
        return done.stdout


def cause(failed: Execution) -> str:
    """A compiler's first error says more than the build tool's last line."""
    lines = [line.strip() for line in failed.stderr[-100_000:].decode(errors="replace").splitlines() if line.strip()]
    if failed.ending != "exited" or not lines:
        return f"it ended as {failed.ending}"
    return next((line for line in lines if ": fatal error: " in line or line.startswith("Error: ")), lines[-1])[-200:]
