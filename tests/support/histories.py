"""Audits of source in memory, with no actor, agent or file: the method's own functions, and answers that a test gives.

first = audit(APP, finds=SINK)                       the built-in analyst, with the rules "A", reports that line
later = audit(APP | edit, first, rules="B")          other rules, told of the first run, find nothing
"""

from itertools import count

from msgspec.structs import replace

from tests.support.runs import make_run
from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.formats.records import Confirmed, ValidationPlan
from vulnhunt.formats.run import BUILTIN, Metadata
from vulnhunt.method import export, transitions
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.history import carry_over
from vulnhunt.method.history.locating import locate
from vulnhunt.method.history.recall import recall
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state import events
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import Audit, Spec
from vulnhunt.method.target.masking import Masker

SINK = "    run(sql + name)"
STORE = f"import db\ndef search(name):\n    sql = 'SELECT'\n{SINK}\ndef count():\n    return 1\n"
APP = {"store.py": STORE, "tools/clock.py": "def later():\n    return 1\n"}
COMMENTED = APP | {"store.py": f"# A comment.\n{STORE}"}
GUARDED = APP | {"store.py": STORE.replace("    sql =", "    check(name)\n    sql =")}
RESTYLED = APP | {"store.py": STORE.replace(SINK, "    run((sql + name))")}
BOUND = APP | {"store.py": STORE.replace(SINK, "    run(sql, [name])")}
DELETED = {"tools/clock.py": APP["tools/clock.py"]}
MOVED = DELETED | {"notes.py": STORE}

_numbers = count(1)
_CONFIRMED = next(record for record in make_run().findings if isinstance(record, Confirmed))


class Plan:
    """What a run makes of the earlier ones before any hunter starts."""

    def __init__(self, files, *earlier, diff=None, **spec):
        self.source = MemorySource(files, diff=diff)
        self.spec = Spec(target="t", repo="r", diff=diff and diff.base, **spec)
        self.history = recall([(run.metadata.run_id, run) for run in earlier], self.source.manifest)
        planner = Planner(self.spec, self.source.target, load_library(), diff and diff.changed)
        works = list(carry_over.with_history(planner.first_ledger(), self.history, self.spec))
        text = {
            path: self.source.text[path] for path in carry_over.files_cited(self.history, planner.target) & {*files}
        }
        self.carrier = carry_over.Carrier(self.history, planner, text, Masker(), works)

    def work(self, path):
        """The planned unit in which a hunter would meet an injection in this file."""
        units = (work for work in self.carrier.works if work.excuse != "carried")
        return next(
            each for each in units if each.unit.attack_class == "Injection" and path in each.unit.starting_paths
        )

    def located(self, text):
        """Each further file that has this line is another place."""
        holders = (each for each in self.source.text.items() if text in each[1])
        cite, *places = (said.Cite(path, lines.index(text) + 1, text.strip(), "Here.") for path, lines in holders)
        claim = said.Claim(
            title="SQL injection", description="d", cwe=89, attacker="a", affected="b", root_cause=cite, trace=(cite,)
        )
        return locate(
            replace(claim, places=tuple(places)), self.source.text, self.source.target, self.history, Masker()
        )


def audit(files, *earlier, finds=None, verdict="lead", blocked=False, rules="A", hunted_by=None, model=BUILTIN, **spec):
    """A quick run. `verdict` is "lead", "rejected", or None for a run that is cancelled before any verifier."""
    plan = Plan(files, *earlier, **{"profile": "quick", "model": model, "verifier_model": model, **spec})
    state, source = Audit(plan.spec), plan.source

    def do(event):
        state.apply(change := transitions.step(state, event))
        return change

    def answer(role, subject, result):
        ticket = do(events.Issued(role, subject)).tickets[0].id
        do(events.Settled(ticket=ticket, result=result, served=tuple(map(source.target.whole, files))))

    do(events.Started(toolchain=None))
    works, carried, recalled = map(tuple, (plan.carrier.works, plan.carrier.candidates, plan.carrier.recalled))
    by_rules = BUILTIN in (model, plan.spec.verifier_model)
    do(events.Planned(works=works, carried=carried, recalled=recalled, rules=rules * by_rules))
    do(events.WaveOpened())
    if planned := {handle: work.unit for handle, work in state.works.items() if work.unit.status == "planned"}:
        found = (plan.located(finds),) if finds else ()
        hosts = tuple(state.handles[plan.work(each.anchor.file).unit.coverage_id] for each in found)
        answers = (
            said.Answer(
                units=(handle,),
                status="candidate" if handle in hosts else "blocked" if blocked else "covered",
                checks=_checked(*unit.starting_paths),
                unresolved=("Why.",) * blocked,
            )
            for handle, unit in planned.items()
        )
        hunt = {"answers": tuple(answers), "candidates": tuple(said.Found(hosts, each.claim) for each in found)}
        own = rules if hunted_by is None else hunted_by
        submitted = events.HuntByRules(**hunt, rules=own) if model == BUILTIN else said.Hunt(**hunt)
        answer("hunter", tuple(planned), events.Hunted(hunt=submitted, located=found))
    do(events.Advanced("critic"))
    do(events.Advanced("validation"))
    for key, candidate in list(state.candidates.items()) if verdict else ():
        own = _checked(candidate.located.anchor.file)
        result = said.Suspect(checks=own, blockers=("Not run.",), validation_plan=ValidationPlan(local="Run it."))
        if candidate.stage == "proposed":
            result = said.Reject(checks=own, reason="No.") if verdict == "rejected" else result
            answer("verifier", (key,), events.Judged(result=result))
    do(events.Ending("2026-03-02T10:00:00Z", None if verdict else Stop("cancelled", "Cancelled.")))
    accepted = Metadata(
        vulnhunt_version="0.1.0",
        run_id=f"run-{next(_numbers)}",
        repo="r",
        target="t",
        source_ref=source.manifest.source_ref,
        profile=plan.spec.profile,
        scope_paths=plan.spec.scope,
        diff=plan.spec.diff,
        model=model,
        verifier_model=plan.spec.verifier_model,
        started_at="2026-03-02T09:00:00Z",
    )
    return export.run_of(accepted, state.view(), source.manifest, {})


def _checked(*paths):
    return (said.Checked(paths=paths, invariant="i", result="r"),)


def confirmed(run):
    """As if its one lead had been confirmed, with the severity high."""
    (lead,) = run.findings
    claim = {name: getattr(lead, name) for name in ("fingerprint", "title", "trace", "evidence")}
    severity = replace(_CONFIRMED.severity, overall_severity="high")
    return replace(run, findings=(replace(_CONFIRMED, **claim, severity=severity),))


def bases(run):
    return [each.basis for each in run.metadata.earlier]
