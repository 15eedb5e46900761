"""From surfaces to units: the first ledger, and the units that agents propose later."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from vulnhunt.errors import suggestion
from vulnhunt.formats.run import BUILTIN
from vulnhunt.formats.terms import as_ref, as_text
from vulnhunt.formats.units import Refs, Status, Unit
from vulnhunt.method.contract import submissions
from vulnhunt.method.contract.submissions import DomainChoice, Recon
from vulnhunt.method.grouping import grouped
from vulnhunt.method.planning.scope import Wanted
from vulnhunt.method.planning.surfaces import BOUNDARIES, Divider, Surface, as_one_unit, of_entry, top_folder
from vulnhunt.method.state.rows import Spec, Work
from vulnhunt.method.target import classes
from vulnhunt.method.target.application import is_application
from vulnhunt.method.target.classes import Domain, Library
from vulnhunt.method.target.fingerprints import digest
from vulnhunt.method.target.lines import Lines, is_under, paths_of
from vulnhunt.method.target.lookup import Target, Unresolved
from vulnhunt.method.target.survey import EntryPoint, Range

UNITS_MAX = 2000
_UNITS_LEFT_OUT_MAX = 200
_UNITS_OF_RECON_MAX = 200
_UNITS_OF_KEYS_MAX = 40
_LINE_BYTES_MAX = 4000  # on average, in a file whose keys a hunter is shown

ALL_SUBSYSTEMS = "profile/quick/all-in-scope-subsystems"
LIFECYCLES = ("normal operation", "start-up and upgrade", "failure and retry")
AUDITED = ("code", "template", "config")
_NOT_AUDITED = {
    "test": "Test code is audited only when --scope names it.",
    "vendored": "Vendored or generated code is audited only when --scope names it.",
}
_OUTSIDE_THE_DIFF = "The change neither touches nor is reached from it."
_EXCLUDED = "The operator excluded it."
_NO_ROOM = f"A plan holds {UNITS_MAX:,} units, and had no room for it. Audit the target in parts, with --scope."
_LIKELIEST = (*classes.OF_ENTRY_POINTS, *classes.OF_CODE)

# The places in a unit's rank.
TIER, TRUST, VALUE, HISTORY, LIKELIHOOD = range(5)


def reranked(work: Work, place: int, value: int) -> Work:
    return replace(work, rank=(*work.rank[:place], value, *work.rank[place + 1 :]))


class Planner:
    """`changed` is the source that a diff touches or that reaches it, and None for a run with no diff."""

    def __init__(self, spec: Spec, target: Target, library: Library, changed: Sequence[Range] | None = None) -> None:
        self.spec = spec
        self.library = library
        self.target = self._with_named_files(target)
        self._classes = library.classes
        self._domain = library.find_domain(spec.domain) if spec.domain else None
        # A change to an import can rebind a name, and a deletion leaves only the lines beside it.
        self._divider = Divider(self.target, Lines(target.survey.idle if changed is None else ()))
        self.wanted = Wanted(spec)
        self._excluded = {path for path in target.files if self.wanted.excludes(path)}
        named = [target.whole(path) for path in target.files if path in self.wanted]
        self.scope = Lines(named if changed is None else Lines(changed).within(named))
        self._narrowed = bool(spec.scope) or changed is not None
        self._lifecycles: Sequence[str | None] = LIFECYCLES if spec.profile == "deep" else (None,)
        self._why_outside = _OUTSIDE_THE_DIFF if spec.diff else "It is outside --scope."

    def _with_named_files(self, target: Target) -> Target:
        """A scope that holds nothing but tests, or vendored code, asks for them to be audited as code."""
        wanted: set[str] = set()
        for folder in self.spec.scope:
            inside = [file for path, file in target.files.items() if is_under(path, folder)]
            if not any(file.purpose == "code" for file in inside):
                wanted |= {file.path for file in inside if file.purpose in _NOT_AUDITED or file.path == folder}
        wanted -= {path for path in wanted if target.files[path].purpose in AUDITED}
        if not wanted:
            return target
        files = (replace(file, purpose="code") if file.path in wanted else file for file in target.manifest.files)
        return Target(replace(target.manifest, files=tuple(files)), target.survey)

    def first_ledger(self, recons: Sequence[Recon] = ()) -> list[Work]:
        files = self.target.files
        audited = [self.target.whole(path) for path, file in files.items() if file.purpose in AUDITED]
        entries = [entry for entry in self.target.survey.entry_points if entry.range.path in files]
        # An entry point is in scope whole or not at all.
        touched = (each.range for each in entries if self.scope.touches(each.range))
        inside = Lines((*self.scope.within(audited), *touched))
        works = list(self._not_to_audit(inside.lacks(audited), entries))
        room = (
            UNITS_MAX
            - _UNITS_OF_RECON_MAX
            - max(len(works), _UNITS_LEFT_OUT_MAX * (1 + 2 * bool(self._narrowed or self._excluded)))
        )
        part = f"scope {digest(*inside.ranges())[:6]}" if self._narrowed else ""
        works += self._fitted(self._divider.divide(inside.within(audited), entries, room, part, self._units_of), room)

        proposed = [*self._of_stray_keys(), *(work for recon in recons for work in self._about_the_source(recon))]
        proposed += self._of_domains([choice for recon in recons for choice in recon.domains])
        merged = {work.unit.coverage_id: work for work in works}
        for work in proposed:
            old = merged.get(work.unit.coverage_id)
            merged[work.unit.coverage_id] = replace(old, notes=(*old.notes, *work.notes)) if old else work
        valuable = {path for recon in recons for path in recon.valuable}
        return [
            work if valuable.isdisjoint(work.unit.starting_paths) else reranked(work, VALUE, 0)
            for _, work in sorted(merged.items())
        ]

    def _not_to_audit(self, outside: Sequence[Range], entries: Sequence[EntryPoint]) -> Iterator[Work]:
        sides = grouped((each.path in self._excluded, each) for each in outside)
        most = 2 * _UNITS_LEFT_OUT_MAX // max(len(sides), 1)
        for excluded, ranges in sides.items():
            surfaces = self._divider.divide(ranges, entries, most, "excluded" if excluded else "outside the scope")
            if sum(len(each.classes) for each in surfaces) > most:
                surfaces = as_one_unit(surfaces)
            for surface in surfaces:
                yield from self._outside(surface)
        for purpose, why in _NOT_AUDITED.items():
            ranges = [self.target.whole(path) for path, file in self.target.files.items() if file.purpose == purpose]
            for surface in as_one_unit(self._divider.divide(ranges, (), _UNITS_LEFT_OUT_MAX // 2)):
                yield from self._left_out(surface, "not_applicable", why)

    def _of_stray_keys(self) -> Iterator[Work]:
        """Keys in files that are neither source nor configuration. The built-in analyst proposes its own units."""
        keys = []
        for each in () if self.spec.model == BUILTIN else self.target.survey.secrets:
            file = self.target.files.get(each.path)
            if file and file.purpose == "other" and not each.is_guessed and file.size <= _LINE_BYTES_MAX * file.lines:
                keys.append(Range(each.path, max(1, each.line - 2), min(file.lines, each.line + 2)))
        inside = self.scope.within(Lines(keys).ranges())
        for surface in as_one_unit(self._divider.divide(inside, (), _UNITS_OF_KEYS_MAX, "keys")):
            yield from self._of_classes(replace(surface, classes=(classes.CRYPTOGRAPHY,)))

    def _fitted(self, surfaces: Sequence[Surface], room: int) -> Iterator[Work]:
        """Where even the coarsest division is too much, each cluster that finds no room is one deferred unit."""
        clusters = grouped((surface.cluster, surface) for surface in surfaces)
        spare = room - len(clusters)
        for cluster in sorted(clusters.values(), key=_exposure):
            if (more := sum(map(self._units_of, cluster)) - 1) <= spare:
                spare -= more
                yield from (work for surface in cluster for work in self._of_classes(self._with_domain(surface)))
            else:
                (work,) = self._left_out(as_one_unit(cluster)[0], "deferred", _NO_ROOM)
                yield replace(work, excuse="nothing_examined")

    def proposed_by(self, recon: Recon) -> Iterator[Work]:
        """Raises `Unresolved` for a reference to nothing."""
        yield from self._about_the_source(recon)
        yield from self._of_domains(recon.domains)

    def _about_the_source(self, recon: Recon) -> Iterator[Work]:
        for path in recon.valuable:
            self.target.whole(path)
        for focus in recon.focus:
            if not any(is_under(path, focus.path.rstrip("/")) for path in self.target.files):
                raise Unresolved(f"There is no file or folder {focus.path!r}.")
        yield from self.proposed(recon.surfaces)
        for invariant in recon.invariants:
            surface = self._named(invariant.file, invariant.symbol, classes.BUSINESS_LOGIC)
            yield from self.units_for(surface, f"This must hold: {invariant.statement}")

    def _of_domains(self, choices: Iterable[DomainChoice]) -> Iterator[Work]:
        """A domain that several agents choose is one surface, with the files of them all."""
        chosen: dict[Domain, list[DomainChoice]] = defaultdict(list)
        for choice in choices:
            if (domain := self.library.find_domain(choice.domain)) is None:
                hint = suggestion(choice.domain, self.library.companions)
                raise Unresolved(f"There is no domain {choice.domain!r}.{hint}")
            chosen[domain].append(choice)
        for domain, alike in chosen.items():
            ranges = [self.target.whole(path) for path in sorted({path for each in alike for path in each.files})]
            surface = Surface(
                ref=f"domain/{domain.file}",
                label=f"boundaries of {domain.file}",
                ranges=self.scope.within(ranges) or tuple(ranges),
                classes=tuple(each.id for each in domain.classes),
            )
            for reason in () if self._domain else dict.fromkeys(each.reason for each in alike):
                yield from self.units_for(surface, reason)

    def proposed(self, surfaces: Iterable[submissions.Surface]) -> Iterator[Work]:
        for each in surfaces:
            if (attack_class := self.library.find_class(each.attack_class)) is None:
                if domain := self.library.find_domain(each.attack_class):
                    choice = " | ".join(known.name for known in domain.classes)
                    raise Unresolved(f"Name one of the classes of {domain.file}: {choice}")
                names = (known.name for known in self._classes.values())
                hint = suggestion(each.attack_class.partition("#")[2] or each.attack_class, names)
                raise Unresolved(f"There is no attack class {each.attack_class!r}.{hint}")
            yield from self.units_for(self._named(each.file, each.symbol, attack_class.id), each.reason)

    def units_for(self, surface: Surface, note: str) -> Iterator[Work]:
        """The units of a surface that the survey did not plan, in or out of scope as the case is."""
        works = self._of_classes(surface) if any(map(self.scope.touches, surface.ranges)) else self._outside(surface)
        return (replace(work, notes=(note,)) for work in works)

    def _named(self, path: str, symbol: str, attack_class: str) -> Surface:
        name, lines = self.target.resolve(path, symbol)
        if entry := self.target.entry(path, name):
            return replace(of_entry(entry), classes=(attack_class,))
        label = f"{path}: {name}" if name else f"file {path}"
        return Surface(ref=f"source/{path}#{name}", label=label, ranges=(lines,), classes=(attack_class,))

    def _with_domain(self, surface: Surface) -> Surface:
        if self._domain and classes.OBVIOUS in surface.classes:  # the surfaces that hold their files whole
            return replace(surface, classes=(*surface.classes, *(each.id for each in self._domain.classes)))
        return surface

    def _units_of(self, surface: Surface) -> int:
        """How many the first ledger makes of a surface in scope."""
        if not self._domain:
            return len(surface.classes) * len(self._lifecycles)
        added = len(self._with_domain(surface).classes) - len(surface.classes)
        return len(surface.classes) + added * len(self._lifecycles)

    def _of_classes(self, surface: Surface) -> Iterator[Work]:
        for attack_class in surface.classes:
            if self._domain and not attack_class.startswith(f"{self._domain.file}#"):
                why = f"The run is limited to the domain {self._domain.file}."
                yield self._work(surface, attack_class, None, "out_of_scope", (why,))
            else:
                yield from (self._work(surface, attack_class, each, "planned", ()) for each in self._lifecycles)

    def _outside(self, surface: Surface) -> Iterator[Work]:
        excluded = self._excluded.issuperset(paths_of(surface.ranges))
        return self._left_out(surface, "out_of_scope", _EXCLUDED if excluded else self._why_outside)

    def _left_out(self, surface: Surface, status: Status, why: str) -> Iterator[Work]:
        return (self._work(surface, attack_class, None, status, (why,)) for attack_class in surface.classes)

    def _work(
        self, surface: Surface, attack_class: str, lifecycle: str | None, status: Status, why: tuple[str, ...]
    ) -> Work:
        paths = paths_of(surface.ranges)
        subsystem = ALL_SUBSYSTEMS if self.spec.profile == "quick" else _subsystem(paths[0])
        refs = Refs(
            as_ref(surface.ref), f"boundary/{surface.boundary}", as_ref(subsystem), as_ref(attack_class), lifecycle
        )
        companion = self.library.companions.get(attack_class.partition("#")[0])
        blocks = [f"{companion.file}#{name}" for name, _ in companion.blocks] if companion else []
        unit = Unit(
            coverage_id=refs.coverage_id,
            canonical_refs=refs,
            surface=as_text(surface.label),
            boundary=BOUNDARIES[surface.boundary],
            subsystem=as_text(subsystem.removeprefix("subsystem/")),
            attack_class=self._classes[attack_class].name,
            lifecycle=lifecycle,
            starting_paths=paths,
            ordinary_attack_class_block=None if companion else attack_class,
            selected_companion_blocks=(*blocks, attack_class) if companion else (),
            excluded_blocks=(),
            prior_status="none",
            attempts=(),
            wave=1,
            status=status,
            agent_id=None,
            reviewed_paths=(),
            local_checks=(),
            result_fingerprints=(),
            unresolved=why,
        )
        likelihood = _LIKELIEST.index(attack_class) if attack_class in _LIKELIEST else len(classes.OF_ENTRY_POINTS)
        rank = (1, list(BOUNDARIES).index(surface.boundary), 1, 1, likelihood)
        files = (self.target.files[path] for path in paths if path in self.target.files)
        application = any(is_application(file.path, file.language, file.purpose) for file in files)
        return Work(unit=unit, ranges=surface.ranges, rank=rank, cluster=surface.cluster, application=application)


def _exposure(cluster: Iterable[Surface]) -> int:
    return min(list(BOUNDARIES).index(each.boundary) for each in cluster)


def _subsystem(path: str) -> str:
    return f"subsystem/{top_folder(path) or '(root)'}"
