"""The actor that alone holds the engine, the leases' containers and the right to issue receipts.

Two things are rationed. A *seat* is the right to hold a container, kept from a lease's first use to its release. A
*slot* is the right to use CPU and memory, kept only while a container starts or a command runs. Whoever has a slot
waits for nothing else, and a replay needs slots only, so holders of seats cannot block one another.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from actors import Inbox, Letter
from actors.mailbox import Reply
from actors.turns import Turns
from sandbox import choice
from sandbox.commands import capped, command, path_parts
from sandbox.engine import TMP_BYTES, Container, Engine, Environment, Host, Lost, Spec
from sandbox.interface import (
    BrokerMessage,
    Check,
    Control,
    Counts,
    Execute,
    Execution,
    Lease,
    Prepare,
    ReadCounts,
    Receipt,
    Release,
    Replay,
    SandboxError,
    Toolchain,
    Trial,
    Write,
)
from sandbox.settings import Settings
from sandbox.tracing.plan import Plan
from sandbox.tracing.tracer import Planner, Tracer, plan_apart
from sandbox.trials import refuse_malformed, run_trial

_DEFAULTS = Settings()
_SEATS_MIN, _SEATS_MAX = 64, 200  # each takes several descriptors
_KEEP_MAX = 64
_AFRESH = "Its scratch is lost; the next command starts in an empty one, so write your files again"


@dataclass
class _Holding:
    """What the broker has for one lease."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    work: set[anyio.CancelScope] = field(default_factory=set)
    container: Container | None = None
    epoch: int = 0
    released: bool = False


class Broker:
    """`state` is a folder of the broker's own, and `owner` is unique among the live processes that share it."""

    _children: TaskGroup

    def __init__(
        self,
        state: Path,
        settings: Settings = _DEFAULTS,
        *,
        owner: str,
        engine: Engine | None = None,
        planner: Planner = plan_apart,
    ) -> None:
        self._state, self._settings, self._owner = state, settings, owner
        self._engine, self._planner = engine, planner
        self._loaded: dict[str, Engine] = {}
        self.engine_name: str | None = None  # once one is chosen
        self._started = self._failed = 0
        self._bereft: set[str] = set()  # leases that lost their scratch to our restart and have not been told
        self._reset()

    @property
    def counts(self) -> Counts:
        waiting = self._seats.waiting + self._slots.waiting
        return Counts(
            live=self._live, running=self._slots.taken, waiting=waiting, started=self._started, failed=self._failed
        )

    def _reset(self) -> None:
        self._holdings: dict[str, _Holding] = {}
        self._environments: dict[str, Environment] = {}
        self._proved: set[tuple[int, str]] = set()  # (epoch, image)
        self._seats, self._slots = Turns(0), Turns(0)
        self._live = 0

    async def __call__(self, inbox: Inbox[BrokerMessage]) -> None:
        self._proving = anyio.Lock()
        try:
            async with anyio.create_task_group() as self._children:
                async for letter in inbox:
                    self._receive(letter)
                self._children.cancel_scope.cancel()
        finally:
            self._bereft |= {lease for lease, holding in self._holdings.items() if holding.container}
            with anyio.CancelScope(shield=True):
                for engine in filter(None, {self._engine, *self._loaded.values()}):
                    await engine.close()
            self._reset()

    def _receive(self, letter: Letter[BrokerMessage]) -> None:
        # Holdings are looked up here, in mailbox order, so that no child can start a container after its release.
        start = self._children.start_soon
        match message := letter.message:
            case Prepare():
                start(letter.reply(message).answer_with, self._prepare, message)
            case Check():
                start(letter.reply(message).answer_with, self._check, message)
            case Write():
                start(letter.reply(message).answer_with, self._write, message, self._holding(message.lease))
            case Execute():
                start(letter.reply(message).answer_with, self._execute, message, self._holding(message.lease))
            case Replay():
                start(letter.reply(message).answer_with, self._replay, message)
            case Release():
                self._bereft.discard(message.lease.id)
                start(self._release, letter.reply(message), self._holdings.pop(message.lease.id, _Holding()))
            case ReadCounts():
                letter.reply(message).answer(self.counts)
            case _:
                assert_never(message)

    def _holding(self, lease: Lease) -> _Holding:
        return self._holdings.setdefault(lease.id, _Holding())

    async def _connect(self) -> tuple[Engine, Host]:
        engine = self._engine or await self._choose()
        host = await engine.connect()
        self._engine = engine
        limits = self._settings.limits
        # Commands spend much of their time starting or waiting, so two share a CPU. Memory is not overbooked.
        slots = min(int(2 * host.cpus / limits.cpus), host.memory_bytes * 3 // 4 // limits.memory_bytes)
        seats = min(host.memory_bytes // (limits.scratch_bytes + TMP_BYTES), _SEATS_MAX)
        self._slots.resize(self._settings.commands_max or max(slots, 1))
        self._seats.resize(self._settings.containers_max or max(seats, _SEATS_MIN))
        return engine, host

    async def _choose(self) -> Engine:
        """The choice is made afresh until an engine has connected."""
        name = self.engine_name = choice.chosen(self._settings)
        if name not in self._loaded:
            self._loaded.setdefault(name, await choice.load(name, self._state, self._settings, self._owner))
        return self._loaded[name]

    async def _prepare(self, message: Prepare) -> Toolchain:
        engine, _ = await self._connect()
        environment = await engine.environment(message.toolchain, message.target)
        await self._proven(environment)
        self._environments[environment.toolchain.name] = environment
        return environment.toolchain

    async def _check(self, message: Check) -> tuple[Control, ...]:
        engine, host = await self._connect()
        environment = await engine.environment(message.toolchain)
        async with self._proving:
            return await self._prove(engine, host, environment)

    async def _prove(self, engine: Engine, host: Host, environment: Environment) -> tuple[Control, ...]:
        controls = await engine.prove(environment)
        if all(control.enforced for control in controls):
            self._proved.add((host.epoch, environment.image))
        else:
            self._proved.discard((host.epoch, environment.image))
        return controls

    async def _proven(self, environment: Environment) -> tuple[Engine, Host]:
        """The engine, once its controls are proved for this environment and since its last restart."""
        engine, host = await self._connect()
        if (host.epoch, environment.image) not in self._proved:
            async with self._proving:
                if (host.epoch, environment.image) not in self._proved:
                    controls = await self._prove(engine, host, environment)
                    if failed := [f"{each.name} ({each.evidence})" for each in controls if not each.enforced]:
                        raise SandboxError(f"nothing is run, because these are not enforced: {'; '.join(failed)}")
        return engine, host

    async def _environment(self, lease: Lease) -> Environment:
        if lease.toolchain not in self._environments:
            engine, _ = await self._connect()
            self._environments[lease.toolchain] = await engine.environment(lease.toolchain)
        return self._environments[lease.toolchain]

    async def _start(self, spec: Spec) -> tuple[Container, int]:
        engine, host = await self._proven(spec.environment)
        try:
            container = await engine.start(spec)
        except SandboxError:
            self._failed += 1
            raise
        self._live += 1
        self._started += 1
        return container, host.epoch

    async def _remove(self, container: Container) -> None:
        await container.remove()
        self._live -= 1

    async def _vacate(self, holding: _Holding) -> None:
        if (container := holding.container) is not None:
            holding.container = None
            await self._remove(container)
            self._seats.give_back()

    async def _seat(self, lease: Lease, holding: _Holding) -> Container:
        if lease.id in self._bereft:
            self._bereft.discard(lease.id)
            raise Lost("the sandbox broker restarted")
        _, host = await self._connect()
        if holding.container is not None:
            if holding.epoch != host.epoch:
                raise Lost("the engine restarted")
            return holding.container
        environment = await self._environment(lease)
        spec = Spec(
            environment=environment, limits=self._settings.limits, target=lease.target, artifacts=lease.artifacts
        )
        await self._seats.take(lease.group, lease.urgent)
        try:
            async with self._slots.turn(lease.group, lease.urgent):
                holding.container, holding.epoch = await self._start(spec)
        except BaseException:
            self._seats.give_back()
            raise
        return holding.container

    @asynccontextmanager
    async def _using(self, holding: _Holding) -> AsyncIterator[None]:
        """Sole use of a lease, cut short by its release."""
        with anyio.CancelScope() as scope:
            holding.work.add(scope)
            try:
                async with holding.lock:
                    if not holding.released:
                        try:
                            yield
                        except Lost as lost:
                            self._failed += 1
                            await self._vacate(holding)
                            raise SandboxError(f"{lost}. {_AFRESH}") from None
                        return
            finally:
                holding.work.discard(scope)
        raise SandboxError("the lease was released before this was done")

    async def _write(self, message: Write, holding: _Holding) -> None:
        path_parts(message.file.path)
        async with self._using(holding):
            container = await self._seat(message.lease, holding)
            await container.write((message.file,))

    async def _execute(self, message: Execute, holding: _Holding) -> Execution:
        lease, limits = message.lease, self._settings.limits
        if len(message.keep) > _KEEP_MAX:
            raise SandboxError(f"one command may keep at most {_KEEP_MAX} files")
        timeout_s = limits.wall_clock_s if message.timeout_s is None else min(message.timeout_s, limits.wall_clock_s)
        async with self._using(holding):
            asked = command(await self._environment(lease), message.argv, timeout_s, env=message.env)
            container = await self._seat(lease, holding)
            async with self._slots.turn(lease.group, lease.urgent):
                execution = capped(await container.run(asked), limits.output_bytes)
            promoted, refused = await container.promote(message.keep) if message.keep else ((), ())
        return replace(execution, promoted=promoted, refused=refused)

    async def _replay(self, message: Replay) -> tuple[Receipt, ...]:
        refuse_malformed(message)
        lease = message.lease
        environment = await self._environment(lease)
        await self._proven(environment)
        async with self._slots.turn(lease.group, lease.urgent):
            plan = await self._planner(lease.target, message.watch) if message.watch else Plan()
        replaced = {file.path for trial in message.trials for file in trial.replaced}
        touched = tuple(sorted(replaced | {file.path for file in plan.files}))
        receipts: dict[int, Receipt] = {}
        errors: list[SandboxError] = []

        async def attempt(index: int, trial: Trial) -> None:
            tracer = Tracer(message.watch, plan, trial)
            spec = Spec(
                environment=environment,
                limits=self._settings.limits,
                target=lease.target,
                replaced=(*trial.replaced, *tracer.files),
                decoys=touched,
            )
            try:
                async with self._slots.turn(lease.group, lease.urgent):
                    container, _ = await self._start(spec)
                    try:
                        receipts[index] = await run_trial(container, spec, message, trial, tracer)
                    finally:
                        await self._remove(container)
            except SandboxError as error:
                errors.append(SandboxError(f"the {trial.name} trial could not run: {error}"))
                trials.cancel_scope.cancel()

        async with anyio.create_task_group() as trials:
            for index, trial in enumerate(message.trials):
                trials.start_soon(attempt, index, trial)
        if errors:
            raise errors[0]
        return tuple(receipts[index] for index in range(len(message.trials)))

    async def _release(self, reply: Reply[None], holding: _Holding) -> None:
        holding.released = True
        for scope in holding.work:
            scope.cancel()
        async with holding.lock:
            await self._vacate(holding)
        reply.answer(None)
