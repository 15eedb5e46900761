"""The probes of one trial, and what they saw."""

import re
import secrets
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeAlias

import anyio
import msgspec

from sandbox.commands import encoded, path_parts
from sandbox.engine import SCRATCH
from sandbox.interface import File, SandboxError, Trace, Trial, Watch
from sandbox.tracing.plan import Plan
from sandbox.tracing.probes import probe

Planner: TypeAlias = Callable[[str, Watch], Awaitable[Plan]]

FOLDER = ".trace"
_CAUSE, _STEP = f"{FOLDER}/cause", f"{FOLDER}/step"
SIGNALS = (File(_CAUSE, ""), File(_STEP, ""))
READING = ("stat", "-c", "%Y", *(f"{SCRATCH}/{each.path}" for each in SIGNALS))
_PARSING_S = 60.0


async def plan_apart(target: str, watch: Watch) -> Plan:
    """A failure is an error, never a reason to go without tracing."""
    for line in (watch.cause, *watch.steps):
        path_parts(line.file)
    program = (sys.executable, "-m", "sandbox.tracing.plan")
    cannot = f"{watch.cause.file} could not be prepared for tracing"
    try:
        with anyio.fail_after(_PARSING_S):
            asked = msgspec.json.encode((target, watch))
            done = await anyio.run_process(program, input=asked, check=False, cwd=Path(__file__).parents[2])
    except OSError as error:  # a timeout is one too
        raise SandboxError(f"{cannot}: {error.strerror or f'parsing took over {_PARSING_S:g} s'}") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise SandboxError(f"{cannot}: {last or f'the parser ended with status {done.returncode}'}")
    return msgspec.json.decode(done.stdout, type=Plan)


class Tracer:
    """A file that the trial replaces has no probes, and then the trial is not traced."""

    def __init__(self, watch: Watch | None, plan: Plan, trial: Trial) -> None:
        self._watch, self._plan = None if trial.replaced else watch, plan
        # Times of long ago, so that nothing but a probe sets them.
        self._secrets = {name: 1 + secrets.randbelow(1 << 30) for name in (_CAUSE, _STEP)}
        self._probes: list[str] = []
        self.files: tuple[File, ...] = ()  # what the trial has instead of the target's own
        for file in plan.files if self._watch else ():
            text = file.text
            spots = [*((spot, _CAUSE) for spot in file.cause), *((spot, _STEP) for spot in file.steps)]
            for spot, name in sorted(spots, key=lambda each: -each[0].offset):
                self._probes.append(probe(file.path, file.grammar, spot.form, f"{SCRATCH}/{name}", self._secrets[name]))
                text = text[: spot.offset] + self._probes[-1] + text[spot.offset :]
            self.files += (File(file.path, text),)

    def without_probes(self, output: bytes) -> bytes:
        """A traceback quotes source, and should quote it as it was written."""
        for text in self._probes:
            pointer = rb"(.{0,500}\n) {%d}(?= *[~^])" % len(text)  # the line below, which points into this one
            output = re.sub(re.escape(encoded(text)) + pointer, rb"\1", output)
            output = output.replace(encoded(text), b"").replace(encoded(text.strip()), b"")
        return output

    def trace(self, reading: bytes) -> Trace | None:
        """`reading` is what `READING` printed after the trial."""
        if self._watch is None:
            return None
        cause = self._watch.cause
        ran, stepped = (b"%d" % self._secrets[name] in reading.split() for name in (_CAUSE, _STEP))
        if not self.files:
            return Trace(cause.file, cause.line, "not_traced", self._plan.untraced)
        if not ran:
            return Trace(cause.file, cause.line, "not_run")
        if not any(file.steps for file in self._plan.files):
            return Trace(cause.file, cause.line, "ran_on_load" if self._plan.on_load else "ran")
        return Trace(cause.file, cause.line, "ran" if stepped else "only_loaded")
