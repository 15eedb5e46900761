"""When an earlier run's reconnaissance still holds, so that its agents need not be paid for again.

It is taken only from source that is the same as today's, or that this branch once was. So what a pull request
made an agent believe never reaches a run of another branch. For a --diff run, today's source is that of its base.
"""

from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec import Struct

from sandbox.interface import Toolchain
from vulnhunt.formats.run import BUILTIN, Reconnoitred, Run
from vulnhunt.method.contract.submissions import Recon
from vulnhunt.method.contract.trust import is_document
from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.method.history.moves import hashes_at_base, hashes_of
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state.rows import Ticket, View
from vulnhunt.method.target.fingerprints import digest
from vulnhunt.method.target.lines import paths_of
from vulnhunt.method.target.lookup import Unresolved
from vulnhunt.method.target.survey import Manifest

_CHANGED_PERCENT_MAX = 10  # of the files
_DIFF_FILES_MAX = 3  # a diff may change this many, however few the target has


class Reusable(Struct, frozen=True):
    run_id: str
    kept: Reconnoitred
    files_changed: int  # since that run


def to_keep(view: View) -> Iterator[Reconnoitred]:
    """A run's own. What it reused stays with the run that made it, against whose source it is judged."""
    spec, bases = view.spec, dict(view.progress.recon_bases)
    for ticket in () if spec.scope or spec.domain or spec.diff else view.tickets:
        if ticket.recon and ticket.subject[0] in bases:
            yield Reconnoitred(
                subject=ticket.subject,
                basis=bases[ticket.subject[0]],
                read=distinct((*paths_of(ticket.served), *ticket.served_in_part)),
                answer=msgspec.json.decode(msgspec.json.encode(ticket.recon)),
            )


def on_same_source(runs: Sequence[Run], manifest: Manifest) -> Iterator[Reusable]:
    """The reconnaissance that today's files bear out, newest first."""
    now = hashes_of(manifest.files)
    base = hashes_at_base(manifest)
    change = _differing(base, now)
    if len(change) > max(_DIFF_FILES_MAX, len(now) * _CHANGED_PERCENT_MAX // 100):
        return
    # A change to code is judged against the design as it was. One to a document or a manifest restates the design.
    code = {file.path for file in manifest.files if file.purpose in ("code", "template")}
    for run in (each for each in reversed(runs) if each.metadata.reconnaissance):
        then, source = hashes_of(run.files), run.metadata.source_ref
        drift = _differing(then, base)
        is_own_past = not source.dirty and source.commit in manifest.ancestors
        if drift and not (is_own_past and 100 * len(drift) <= _CHANGED_PERCENT_MAX * len(then)):
            continue
        stale = drift | (change - code)
        changed = _differing(then, now)
        # Files that an agent never opened can overturn its answer too.
        overturned = {"principals"} if any(map(is_document, changed)) else set()
        if code & (change - then.keys() if manifest.diff else drift):
            overturned |= {"surfaces", "focus"}
        for kept in run.metadata.reconnaissance:
            if stale.isdisjoint(kept.read) and overturned.isdisjoint(kept.subject[:1]):
                yield Reusable(run.metadata.run_id, kept, len(changed))


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    return {path for path, _ in one.items() ^ other.items()}


def bases(planner: Planner, toolchain: Toolchain | None, release: str) -> dict[str, str]:
    """For each topic, a digest of what its agent is told besides the source. The built-in analyst costs nothing."""
    spec = planner.spec
    if spec.model == BUILTIN:
        return {}
    # A library's public functions come and go without changing where input arrives.
    entries = {
        (
            each.range.path,
            each.kind != "library" and (each.symbol, each.methods, each.route, each.other_routes, each.guards),
        )
        for each in planner.target.survey.entry_points
    }
    told = (release, spec.model, spec.facts, spec.exclude, sorted(planner.library.classes))
    tools = toolchain and (toolchain.tools, toolchain.packages, toolchain.left_out)
    return {
        "product": digest(*told),
        "execution": digest(*told, tools, msgspec.json.encode(spec.start).decode()),
        **dict.fromkeys(("principals", "surfaces", "focus"), digest(*told, sorted(map(repr, entries)))),
    }


def holding(offered: Sequence[Reusable], today: Mapping[str, str], planner: Planner) -> tuple[Ticket, ...]:
    """As closed tickets, named after the runs that they come from. A `deep` run is asked for a second look."""
    found: dict[tuple[str, ...], Ticket] = {}
    for each in () if planner.spec.profile == "deep" else offered:
        subject = each.kept.subject
        if subject not in found and len(subject) == 2 and today.get(subject[0]) == each.kept.basis:
            try:
                recon = msgspec.convert(each.kept.answer, Recon)
                list(planner.proposed_by(recon))
            except (msgspec.ValidationError, Unresolved):
                continue
            age = f"Files changed since: {each.files_changed}."
            found[subject] = Ticket(
                id=each.run_id, role="recon", wave=0, subject=subject, state="done", detail=age, recon=recon
            )
    asked = {focus.path for ticket in found.values() if ticket.recon for focus in ticket.recon.focus}
    return tuple(ticket for (topic, path), ticket in found.items() if topic != "focus" or path in asked)


def notices(reused: Sequence[Ticket]) -> Iterator[str]:
    for (run_id, age), topics in grouped(((each.id, each.detail), each.subject[0]) for each in reused).items():
        yield f"Reconnaissance of {', '.join(distinct(topics))} was not repeated, but taken from run {run_id}. {age}"
