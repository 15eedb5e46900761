"""CPU per update of a 200-unit ledger and of a 2,000-unit one: `python -m bench.ledger_updates`.

Each update goes alone through the real bank and keeper to a commit in SQLite. Exits with 1 if the ratio is over 1.5.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import anyio

from vulnhunt.agents.library import load_library
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.bank import Draw, Post
from vulnhunt.audit.context import Context, open_context, text_of
from vulnhunt.audit.messages import Read, Reserve
from vulnhunt.audit.offloading import now
from vulnhunt.audit.postings import Accept
from vulnhunt.formats.records import ValidationPlan
from vulnhunt.formats.run import Usage
from vulnhunt.method.contract import submissions
from vulnhunt.method.history.locating import locate
from vulnhunt.method.state import events
from vulnhunt.method.state.rows import Work
from vulnhunt.method.target import classes
from vulnhunt.service.config import Config
from vulnhunt.service.intake import new_run_id
from vulnhunt.service.orders import Order
from vulnhunt.service.runtime import Runtime, open_runtime, own_user

RATIO_MAX = 1.5
_PACK = 10  # units in a file, which one hunter answers for, with one candidate
_TURNS = 4
_FILE = "".join(f"def handle_{number}(text):\n    return text * {number}\n\n\n" for number in range(_PACK))


class Ledger:
    """Takes one audit through hunting and validation, and adds the CPU time of each update to `costs`."""

    def __init__(self, runtime: Runtime, case: Context, costs: dict[str, list[float]]) -> None:
        self._actors = runtime.actors
        self._case = case
        self._costs = costs

    async def work_through(self) -> None:
        surfaces = (
            submissions.Surface(file=path, symbol=f"handle_{number}", attack_class=classes.INJECTION, reason="Input.")
            for path in self._case.source.files
            for number in range(_PACK)
        )
        await self._post(events.Started(toolchain=None, no_sandbox="None is needed."))
        await self._post(events.Planned(works=tuple(self._case.planner.proposed(surfaces))))
        await self._post(events.WaveOpened())
        works = (await self._view()).works
        for at in range(0, len(works), _PACK):
            await self._hunt(works[at : at + _PACK])
        await self._post(events.Advanced("critic"))
        await self._post(events.Advanced("validation"))
        for candidate in (await self._view()).candidates:
            checks, plan = _checks(candidate.located.claim.root_cause.file), ValidationPlan(local="Call it.")
            lead = submissions.Suspect(checks=checks, blockers=("It was not run.",), validation_plan=plan)
            await self._invoke("verifier", (candidate.fingerprint,), events.Judged(result=lead))
        view = await self._view()
        examined = sum(work.unit.status in ("covered", "candidate") for work in view.works)
        final = sum(candidate.stage == "final" for candidate in view.candidates)
        if not examined == final * _PACK == len(self._case.source.files) * _PACK:
            raise SystemExit(f"The ledger was not worked through: {examined} units examined, {final} verdicts.")
        await self._post(events.Ending(now()))

    async def _hunt(self, works: tuple[Work, ...]) -> None:
        case, path, handles = self._case, works[0].ranges[0].path, tuple(work.handle for work in works)
        cite = submissions.Cite(file=path, line=2, quote="return text", description="Input is used here.")
        words = dict.fromkeys(("title", "description", "attacker", "affected"), f"Input in {path}")
        claim = submissions.Claim(**words, cwe=89, root_cause=cite, trace=(cite,))
        answers = (
            submissions.Answer(units=handles[:1], status="candidate", checks=_checks(path)),
            submissions.Answer(units=handles[1:], status="covered", checks=_checks(path)),
        )
        hunt = submissions.Hunt(answers=answers, candidates=(submissions.Found(handles[:1], claim),))
        text = await text_of(case.source, [path])
        located = locate(claim, text, case.planner.target, case.admission.history, case.masker)
        served = tuple(each for work in works for each in work.ranges)
        await self._invoke("hunter", handles, events.Hunted(hunt=hunt, located=(located,)), served)

    async def _invoke(self, role, subject: tuple[str, ...], result: events.Result, served: tuple = ()) -> None:
        run_id = self._case.run_id
        ticket = await self._timed(f"{role}'s ticket", Draw(run_id=run_id, role=role, subject=subject))
        for turn in range(1, _TURNS + 1):
            await self._timed("turn's usage", Post(run_id, events.Metered(ticket, Usage(requests=turn), 0)))
        settled = events.Settled(ticket=ticket, result=result, usage=Usage(requests=_TURNS), served=served)
        await self._timed(f"{role}'s result", Post(run_id, settled))

    async def _timed(self, kind: str, request: Draw | Post):
        start = time.process_time()
        answer = await self._actors.bank.ask(request, timeout_s=ANSWER_S)
        self._costs[kind].append(time.process_time() - start)
        return answer

    async def _post(self, event: events.Event) -> None:
        await self._actors.bank.ask(Post(self._case.run_id, event), timeout_s=ANSWER_S)

    async def _view(self):
        return await self._actors.keeper.ask(Read(self._case.run_id), timeout_s=ANSWER_S)


def _checks(path: str) -> tuple[submissions.Checked, ...]:
    return (submissions.Checked(paths=(path,), invariant="Input stays data.", result="Read each line."),)


async def measure(base: Path, units: int, ledgers: int, costs: dict[str, list[float]]) -> None:
    """In a state folder of its own, so that a small ledger does not pay for the rows of a large one."""
    folder = Path(tempfile.mkdtemp(dir=base))
    os.environ["VULNHUNT_HOME"] = str(folder / "home")
    (folder / "target").mkdir()
    for number in range(units // _PACK):
        (folder / "target" / f"part_{number}.py").write_text(_FILE)
    order = Order(target=str(folder / "target"), profile="quick", no_sandbox=True)
    async with open_runtime(Config()) as runtime:
        actors = runtime.actors
        for _ in range(ledgers):
            await actors.keeper.ask(Reserve((run_id := new_run_id(),)), timeout_s=ANSWER_S)
            folder = actors.home.snapshots / run_id
            admission = await runtime.intake.admit(order, run_id, folder, own_user())
            await actors.bank.ask(Accept(admission), timeout_s=ANSWER_S)
            case = await open_context(admission, await actors.open_source(folder), load_library(()), ())
            await Ledger(runtime, case, costs).work_through()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--units", type=int, default=200, help="of the small ledger; the large has ten times as many")
    parser.add_argument("--rounds", type=int, default=3, help="of ten small ledgers and one large")
    options = parser.parse_args()
    if options.rounds < 1 or options.units < 1 or options.units % _PACK:
        parser.error(f"--rounds must be above 0, and --units a multiple of {_PACK}")
    small, large = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="ledger-") as base:
        for _ in range(options.rounds):
            anyio.run(measure, Path(base), options.units, 10, small)
            anyio.run(measure, Path(base), options.units * 10, 1, large)
    print(f"{'mean CPU, ms':20}{options.units:>7,} units{options.units * 10:>7,} units   ratio")
    for costs in (small, large):
        costs["any update"] = [cost for each in costs.values() for cost in each]
    ratios = []
    for kind in small:
        few, many = statistics.mean(small[kind]), statistics.mean(large[kind])
        ratios.append(many / few)
        print(f"{kind:20}{few * 1e3:13.2f}{many * 1e3:13.2f}{many / few:8.2f}")
    verdict = "within" if max(ratios) <= RATIO_MAX else "MISSES"
    updates = len(large["any update"])
    print(f"{updates:,} updates of each size: {verdict} {RATIO_MAX}; load average {os.getloadavg()[0]:.1f}")
    sys.exit(max(ratios) > RATIO_MAX)


if __name__ == "__main__":
    main()
