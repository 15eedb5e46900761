"""One audit, from the gate to its ending.

The conductor remembers nothing that matters. Each turn it reads the stored state, does the next piece of that
phase and stores the outcome, so after a crash a new conductor goes on where the last one stopped.
"""

import math
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import assert_never

import anyio
from msgspec.structs import replace

from actors import Address
from actors.tasks import for_each
from sandbox.interface import BrokerMessage, Prepare, SandboxError, Toolchain
from vulnhunt.audit import jobs, plans
from vulnhunt.audit.asking import ANSWER_S, insist
from vulnhunt.audit.bank import BankMessage, Post
from vulnhunt.audit.context import VERIFYING, Context, models_of, open_context, text_of
from vulnhunt.audit.invocation import Agents, Invoke
from vulnhunt.audit.messages import KeeperRequest, Read
from vulnhunt.audit.offloading import Offload
from vulnhunt.audit.pools import PoolMessage
from vulnhunt.audit.starting import Starter
from vulnhunt.formats.run import Reason
from vulnhunt.formats.start import Startup
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.history import reuse
from vulnhunt.method.history.locating import secret_lines
from vulnhunt.method.planning import reconnaissance
from vulnhunt.method.state import budget, events
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.endings import GAPS
from vulnhunt.method.state.rows import STRIKES_MAX, View
from vulnhunt.method.target.classes import Library
from vulnhunt.method.target.weaknesses import SECRET
from vulnhunt.models.interface import GatewayMessage, Model, Preflight
from vulnhunt.models.specs import describe
from vulnhunt.source.integrity import Damaged
from vulnhunt.source.interface import Source
from vulnhunt.store.home import Home
from vulnhunt.store.rows import Admission

AGENTS_AT_ONCE = 32


@dataclass(frozen=True, kw_only=True)
class Wiring:
    """The addresses and the fixed things that the fleet and every conductor work with."""

    keeper: Address[KeeperRequest]
    bank: Address[BankMessage]
    hunters: Address[PoolMessage]
    verifiers: Address[PoolMessage]
    broker: Address[BrokerMessage]
    gateway: Address[GatewayMessage]
    agents: Agents
    library: Library
    models: tuple[Model, ...]  # as configured today
    home: Home
    open_source: Callable[[Path], Awaitable[Source]]
    offload: Offload
    now: Callable[[], str]


class Conductor:
    def __init__(self, wiring: Wiring, admission: Admission) -> None:
        self._wiring = wiring
        self._admission = admission
        self._spec = admission.spec
        self._models = models_of(admission, wiring.models)
        self._hunter = wiring.agents.agent(self._models[0])
        self._opened: Context | None = None
        self._starter = Starter(wiring.broker)
        self._secrets_masked = 0

    async def conduct(self) -> None:
        """Returns when all that is left is to write the reports."""
        try:
            await self._go_through_phases()
        except* Damaged as faults:
            await self._end(Stop("internal_error", str(faults.exceptions[0])[:1000]))

    async def _go_through_phases(self) -> None:
        while True:
            await self._post(events.Reclaimed())
            view = await insist(self._wiring.keeper, Read(self._admission.run_id))
            match view.progress.phase:
                case "reporting" | "ended":
                    return
                case _ if len(secrets := self._secrets_of_models(view)) > self._secrets_masked:
                    await self._post(events.Remasked((await self._context(view)).masker))
                    self._secrets_masked = len(secrets)
                case _ if view.account.model_lost:
                    detail = next(ticket.detail for ticket in view.tickets if ticket.state == "model_unavailable")
                    if view.progress.phase == "reconnaissance":  # so that the ledger says what was not looked at
                        await self._plan(view, "model_unavailable")
                    await self._end(Stop("model_unavailable", detail))
                case "accepted":
                    await self._start()
                case "reconnaissance" | "hunting" | "validation" if tried := await self._try_starting(view):
                    await self._post(events.Tried(tried))
                case "reconnaissance":
                    await self._reconnoitre(view)
                case "planning":
                    await self._open_wave(view)
                case "hunting":
                    await self._hunt(view)
                case "critic" | "final_critic":
                    await self._criticise(view)
                case "validation":
                    await self._validate(view)
                case phase:
                    assert_never(phase)

    async def _start(self) -> None:
        """The gate, then preflight."""
        if stop := budget.gate(self._spec.budget, self._spec.profile):
            return await self._end(stop)
        for model in filter(None, dict.fromkeys(self._models)):
            # No deadline: a daemon waits for as long as the model has no credit, and says so.
            if failure := await self._wiring.gateway.ask(Preflight(model), timeout_s=math.inf):
                return await self._end(Stop("model_unavailable", f"{describe(model)}: {failure.detail}"))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._open)
            toolchain, no_sandbox = await self._prove_sandbox()
        context = await self._open()
        bases = reuse.bases(context.planner, toolchain, self._admission.metadata.vulnhunt_version)
        reused = reuse.holding(self._admission.history.reconnaissance, bases, context.planner)
        return await self._post(
            events.Started(toolchain=toolchain, no_sandbox=no_sandbox, reused=reused, recon_bases=tuple(bases.items()))
        )

    async def _prove_sandbox(self) -> tuple[Toolchain | None, str]:
        if self._spec.no_sandbox:
            return None, self._spec.no_sandbox
        prepare = Prepare(target=str(self._wiring.home.tree(self._admission.run_id)), toolchain=self._spec.toolchain)
        try:
            return await self._wiring.broker.ask(prepare, timeout_s=ANSWER_S), ""
        except SandboxError as error:
            return None, str(error)

    async def _try_starting(self, view: View) -> tuple[Startup, ...]:
        return await self._starter.try_due(await self._context(view), view) if view.progress.toolchain else ()

    async def _reconnoitre(self, view: View) -> None:
        """Phase 1. What the gate has paid for goes first, so that a repeat cannot take its place."""
        context, due = await self._context(view), reconnaissance.due(view.with_reused)
        jobs = [
            Invoke(
                context=context,
                role="recon",
                subject=reconnaissance.subject_of(each),
                assignment=each,
                promised=promised,
            )
            for each, promised in [each for each in due if each[1]] or due
        ]
        refused = await self._dispatch(jobs, AGENTS_AT_ONCE)
        if len(refused) == len(jobs):
            await self._plan(view, refused[0][1] if refused else None)

    async def _plan(self, view: View, refusal: Reason | None) -> None:
        context = await self._context(view)
        await self._post(await plans.draw_up(context, self._hunter, self._wiring.offload, view, refusal))

    async def _open_wave(self, view: View) -> None:
        """Phase 2 begins, or goes round again, with the reserves."""
        if view.progress.wave and (
            reasons := await plans.declined(await self._context(view), self._hunter, view.works)
        ):
            await self._post(events.Declined(tuple(reasons.items())))
        gap: Reason | None = None
        if view.progress.wave >= self._spec.waves_max:
            gap = "wave_cap_reached"
        elif view.progress.wave:
            reserved = replace(view.account, reserves=budget.reserve(view.account))
            gap = budget.refusal(reserved, "hunter", promised=False)
        await self._post(events.Advanced("validation", Stop(gap, GAPS[gap])) if gap else events.WaveOpened())

    async def _hunt(self, view: View) -> None:
        context = await self._context(view)
        packs = plans.packs(
            context, self._hunter, [work for work in view.works if work.unit.wave <= view.progress.wave]
        )
        if not packs:
            return await self._post(events.Advanced("critic"))
        leads = await self._wiring.agents.hints(context.source) if context.model else ()
        at_once = AGENTS_AT_ONCE if self._spec.budget is None else budget.HUNTERS_AT_ONCE
        at_once = max(1, min(at_once, budget.hunters_affordable(view.account)))
        return await self._leave_unfunded(await self._dispatch(jobs.hunts(context, view, packs, leads), at_once))

    async def _criticise(self, view: View) -> None:
        """A wave's critic, or the final one, and what follows from its answer."""
        phase = view.progress.phase
        tried = [each for each in view.tickets if (each.subject, each.wave) == ((phase,), view.progress.wave)]
        if any(ticket.state == "done" for ticket in tried):
            if any(work.unit.status == "planned" for work in view.works):
                return await self._post(events.Advanced("planning"))
            last = phase == "final_critic" or self._spec.profile == "quick"
            return await self._post(events.Advanced("validation" if last else "final_critic"))
        if reconnaissance.strikes(tried) >= STRIKES_MAX:
            gap = Stop("agent_failures", f"No critic finished. The last one: {tried[-1].detail}")
            return await self._post(events.Advanced("validation", gap))
        for _, reason in await self._dispatch([jobs.critique(await self._context(view), view)], 1):
            await self._post(events.Advanced("validation", Stop(reason, GAPS[reason])))
        return None

    async def _validate(self, view: View) -> None:
        """Phases 3 and 5. Records that are begun are finished first, and a short budget goes in fingerprint order."""
        drafted = [each for each in view.candidates if each.stage == "drafted"]
        proposed = [each for each in view.candidates if each.stage == "proposed"]
        if not drafted and not proposed:
            return await self._end(None)
        context = await self._context(view)
        for turn in (
            [each for each in drafted if each.set_aside],
            drafted,
            jobs.first_to_verify(view, proposed),
        ):
            if turn:
                refused = await self._dispatch(jobs.verifications(context, view, turn), AGENTS_AT_ONCE)
                return await self._leave_unfunded(refused)
        return None

    async def _end(self, stop: Stop | None) -> None:
        await self._post(events.Ending(self._wiring.now(), stop))

    async def _dispatch(self, jobs: Iterable[Invoke], at_once: int) -> list[tuple[Invoke, Reason]]:
        """Run the jobs in their order, and give back those that got no ticket.

        A job that crashes crashes the conductor, but only once the others, which are paid for, have finished.
        """
        refused: list[tuple[Invoke, Reason]] = []
        errors: list[Exception] = []

        async def run(job: Invoke) -> None:
            pool = self._wiring.verifiers if job.role in VERIFYING else self._wiring.hunters
            try:
                # No deadline: this waits for a turn among all audits, and agents have deadlines of their own.
                if not errors and (reason := await pool.ask(job, timeout_s=math.inf)):
                    refused.append((job, reason))
            except Exception as error:
                errors.append(error)

        await for_each(jobs, run, at_once=at_once)
        if errors:
            raise errors[0]
        return refused

    async def _leave_unfunded(self, refused: list[tuple[Invoke, Reason]]) -> None:
        for reason in dict.fromkeys(reason for _, reason in refused):
            subjects = tuple(subject for job, why in refused if why == reason for subject in job.subject)
            await self._post(events.Unfunded(subjects, reason))

    async def _post(self, event: events.Event) -> None:
        await insist(self._wiring.bank, Post(self._admission.run_id, event))

    def _secrets_of_models(self, view: View) -> list[Claim]:
        """Those of the built-in analyst come from the survey, and were masked from the start."""
        return _secret_claims(view) if any(self._models) else []

    async def _open(self) -> Context:
        if self._opened is None:
            source = await self._wiring.open_source(self._wiring.home.snapshots / self._admission.run_id)
            self._opened = await open_context(self._admission, source, self._wiring.library, self._wiring.models)
        return self._opened

    async def _context(self, view: View) -> Context:
        """With what the run has learned since it began, the secrets that agents found included."""
        context, progress = await self._open(), view.progress
        briefing = replace(
            context.briefing,
            architecture=progress.architecture,
            trust=tuple(reconnaissance.trust(view.with_reused if progress.phase != "reconnaissance" else ()).items()),
            toolchain=progress.toolchain,
            startups=progress.startups,
            no_sandbox=progress.no_sandbox,
        )
        claims = _secret_claims(view)
        text = await text_of(context.source, (claim.root_cause.file for claim in claims))
        return replace(context, briefing=briefing, masker=context.masker.with_claimed(secret_lines(claims, text)))


def _secret_claims(view: View) -> list[Claim]:
    return [each.located.claim for each in view.candidates if each.located.anchor.family == SECRET]
