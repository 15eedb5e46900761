"""Choosing versions of Python packages with uv, for projects that it would give up on.

Old projects pin versions that have no wheel, contradict themselves, and leave open what has since broken them. So an
open version is the newest of the project's own time, which is that of its latest pin. Each time that uv refuses, one
thing gives way and it is asked again. Every departure from the manifests is noted.
"""

import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from importlib.resources import files

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sandbox.build.releases import FILE_BYTES_MAX, Release, Releases, Unavailable
from sandbox.build.requirements import OURS, WEAKEST, Want, Wants
from sandbox.build.uv import Chosen, Refusal, Uv
from sandbox.interface import SandboxError

_COMPATIBILITY = tomllib.loads(files(__package__).joinpath("compatibility.toml").read_text())
PACKAGES_MAX, _ROUNDS_MAX = 1000, 300
_ANY, _MOMENT = SpecifierSet(), timedelta(seconds=1)
_NEED = r"([a-z0-9][a-z0-9-]*)(?:\[[^\]]*\])?(?:\{[^}]*\})?((?:[<>=!~]=*[\w.*+!]*[\w*],?)*)"
_NEEDED = re.compile(rf"depends? on (?:one of: )?{_NEED}(?: and (?=[a-z0-9-]+[<>=!~]\S+(?:,| and|\.) ){_NEED})?")
_NAMED = re.compile(
    r"(?:`|you require |versions? of |Because |and |(?<= )(?=[a-z0-9-]+[<>=!~\[{]))([a-z0-9][a-z0-9-]*)"
)


class Chooser:
    """Makes one choice. `build` puts the wheel of a release among uv's, or raises `Unavailable`.

    With `mistrust`, the Python is not one that the project was made for, so a pin that is broken on it gives way.
    """

    def __init__(
        self,
        wants: Wants,
        python: Version,
        releases: Releases,
        uv: Uv,
        build: Callable[[str, Release], None] | None = None,
        *,
        before: datetime | None = None,
        mistrust: bool = False,
    ) -> None:
        self._python, self._releases, self._uv, self._build = python, releases, uv, build
        self._wishes: dict[str, list[Want]] = {}  # strongest first
        self._required: dict[str, set[str]] = {}  # with their extras
        for want in (want for want in wants.required if _applies(want, python)):
            extras = self._required.setdefault(name := _name(want), set())
            extras.update(want.requirement.extras, _COMPATIBILITY["extras"].get(name, ()))
        if len(self._required) > PACKAGES_MAX:
            raise SandboxError(f"the manifests name more than {PACKAGES_MAX} packages")
        ours = [Want(Requirement(f"{n}>={v}"), OURS, -1 if mistrust else WEAKEST) for n, v in _floors(python).items()]
        for want in sorted((*wants.required, *wants.locked, *ours), key=lambda want: (want.rank, not _pin(want))):
            if _applies(want, python):
                self._wishes.setdefault(_name(want), []).append(want)
        releases.look_up(self._required)
        self._ranges = {name: self._agreed(name, wishes) for name, wishes in self._wishes.items()}
        self.before = before or self._latest_pin()
        # Exceptions to `before`. What we add ourselves is of no project's time.
        self._dates: dict[str, datetime | None] = {_name(want): None for want in wants.required if want.origin == OURS}
        self._forced: dict[str, str] = {}  # why their range holds, whatever other packages need
        self._left_out: dict[str, str] = {}  # why; empty where a twin stands in
        self._built: dict[tuple[str, Version], str | None] = {}  # why it failed

    def choose(self, notes: list[str]) -> dict[str, Chosen]:
        for name in self._required:
            self._supply(name, self._ranges[name])
        for _ in range(_ROUNDS_MAX):
            try:
                chosen = self._ask()
            except Refusal as refusal:
                self._give_way(str(refusal))
                continue
            if not (large := [name for name, each in chosen.items() if each.size > FILE_BYTES_MAX]):
                if len(chosen) > PACKAGES_MAX:
                    raise SandboxError(f"the target needs more than {PACKAGES_MAX} packages")
                notes += self._departures(chosen)
                return chosen
            self._left_out |= dict.fromkeys(large, f"its wheel is over {FILE_BYTES_MAX >> 20} MiB")
        raise SandboxError(f"uv still found no versions that fit together after {_ROUNDS_MAX} changes")

    def misfits(self, pythons: Iterable[Version]) -> dict[Version, int]:
        """For each Python, how many packages have no release of the project's time that was made for it."""
        # Our floors hold for one Python only, and would hide what the project's packages need.
        self._ranges |= {name: _ANY for name, wishes in self._wishes.items() if wishes[0].origin == OURS}
        wanted = {name: self._ranges[name] for name in self._required}
        if self.before:
            try:
                self._ask()
            except Refusal as refusal:
                wanted = {name: self._ranges.get(name) or each for name, each in _needs(str(refusal))} | wanted
        counts = dict.fromkeys(pythons, 0)
        for name, each in wanted.items():
            found = self._of_its_time(self._releases.of(name, each))[::-1]
            fits = {python: any(_made_for(name, one, python) for one in found) for python in counts}
            if not any(fits.values()):
                fits = {python: any(one.source(python) for one in found) for python in counts}
            counts = {python: count + (not fits[python]) for python, count in counts.items()}
        return counts

    def _agreed(self, name: str, wishes: list[Want]) -> SpecifierSet:
        """The strongest wish, and each other that can be met with those before it."""
        agreed = wishes[0].requirement.specifier
        for want in wishes[1:]:
            both = agreed & want.requirement.specifier
            if both != agreed and (not agreed or self._releases.of(name, both)):
                agreed = both
            elif wishes[0].origin == OURS and _pin(want) and (fit := self._wheeled(name, agreed)):
                agreed = SpecifierSet(f"=={_nearest(fit, want.requirement.specifier).version}")
        return agreed

    def _latest_pin(self) -> datetime | None:
        pinned = (name for name in self._required if any(_pin(want) and want.rank >= 0 for want in self._wishes[name]))
        found = (self._releases.of(name, self._ranges[name]) for name in pinned)
        dates = [date for each in found if each and (date := each[-1].uploaded)]
        # The files of one release, and releases that go together, are uploaded over some hours.
        return max(dates) + timedelta(days=1) if dates else None

    def _of_its_time(self, found: list[Release]) -> list[Release]:
        found = [each for each in found if each.sound] or found
        early = [each for each in found if not (self.before and each.uploaded and each.uploaded > self.before)]
        return early or found

    def _wheeled(self, name: str, wanted: SpecifierSet) -> list[Release]:
        found = self._releases.of(name, wanted)
        return [
            each for each in found if each.wheels(self._python) or self._built.get((name, each.version), "") is None
        ]

    def _ask(self) -> dict[str, Chosen]:
        def lines(names: Iterable[str], extras: bool = True) -> Iterator[str]:
            for name in names:
                if name not in self._left_out:
                    listed = ",".join(sorted(self._required.get(name, ()))) if extras else ""
                    yield f"{name}{f'[{listed}]' if listed else ''}{self._ranges.get(name, '')}"

        lists = {
            "requirements": lines(self._required),
            "constraints": lines((name for name, each in self._ranges.items() if each), extras=False),
            "overrides": lines(self._forced),
            "excludes": self._left_out,
        }
        return self._uv.resolve(self._python, lists, self.before, self._dates)

    def _supply(self, name: str, wanted: SpecifierSet) -> bool:
        """See to it that uv has a wheel for this need, or does without. Returns whether anything changed."""
        if name in self._left_out:
            return False
        if twin := _COMPATIBILITY["twins"].get(name):
            self._required.setdefault(twin, set())
            self._ranges.setdefault(twin, wanted)
            self._wishes.setdefault(twin, []).append(Want(Requirement(f"{name}{wanted}"), "a package", WEAKEST))
            self._left_out[name] = ""
            return True
        sources = self._of_its_time([each for each in self._releases.of(name, wanted) if each.source(self._python)])
        for source in sources[-1:] if self._build else ():
            # An earlier wheel is better than compiling, but a release that never had wheels is seldom compiled.
            plain = not any(file.is_wheel for file in source.files)
            if (name, source.version) not in self._built and (plain or not self._wheeled(name, wanted)):
                assert self._build
                try:
                    self._build(name, source)
                    self._built[name, source.version], self._dates[name] = None, source.uploaded and self._past(source)
                    return True
                except Unavailable as reason:
                    self._built[name, source.version] = f"building {source.version} failed: {reason}"
        if fit := self._wheeled(name, wanted):
            return self._admit(name, fit)
        failure = next((f", and {why}" for (each, _), why in self._built.items() if each == name and why), "")
        if (fit := self._wheeled(name, _ANY)) and name not in self._forced:
            self._ranges[name] = SpecifierSet(f"=={(nearest := _nearest(fit, wanted)).version}")
            self._forced[name] = f"no wheel of {wanted} fits Python {self._short}{failure}"
            self._admit(name, [nearest])
        elif self._releases.of(name):
            self._left_out[name] = f"the index has no wheel of it for Python {self._short}{failure}"
        else:
            self._left_out[name] = "the index does not have it"
        return True

    def _past(self, release: Release) -> datetime | None:
        return self.before and release.uploaded and max(self.before, release.uploaded + _MOMENT)

    def _admit(self, name: str, fit: list[Release]) -> bool:
        """Move the package's date, if all of these wheels came after it."""
        if not (limit := self._dates.get(name, self.before)):
            return False
        fit = [each for each in fit if each.sound] or fit
        dates = [file.upload_time for each in fit for file in each.wheels(self._python)]
        known = [date for date in dates if date]
        if any((name, each.version) in self._built and not self._built[name, each.version] for each in fit):
            return False
        if len(known) == len(dates) and min(known) < limit:
            return False
        self._dates[name] = min(known) + _MOMENT if len(known) == len(dates) else None
        return True

    def _give_way(self, refusal: str) -> None:
        needs = [(name, each) for name, each in _needs(refusal) if name not in self._left_out]
        needed = list(dict.fromkeys(name for name, _ in needs))
        named = [name for name in dict.fromkeys([*needed, *_NAMED.findall(refusal)]) if name not in self._left_out]
        ranged = [name for name in named if self._ranges.get(name) and name not in self._forced]
        if "No solution found" not in refusal:
            linked = re.search(r"`([a-z0-9-]+)` was included as a URL", refusal)
            blamed = linked or re.search(r"`([a-z0-9][a-z0-9-]*)(`|==| @)", refusal)
            if not blamed or blamed[1] in self._left_out:
                raise SandboxError(f"uv failed ({refusal[:300]})")
            self._left_out[blamed[1]] = "a package takes it from an address" if linked else _gist(refusal)
            return
        # uv lists the needs of every version that it tried. The last are those of the newest.
        for name, each in [*((name, self._ranges[name]) for name in ranged), *reversed(needs)]:
            if (not self._ranges.get(name) or each is self._ranges[name]) and self._supply(name, each):
                return
        if self.before and (dated := [name for name in needed if name not in ranged and self._dates.get(name, True)]):
            self._dates |= dict.fromkeys(dated)
            return
        ranks = {name: min(w.rank for w in self._wishes[name] if w.requirement.specifier) for name in ranged}
        weakest = max(ranged, key=ranks.__getitem__, default=None)
        if weakest and (ranks[weakest] > min(ranks.values()) or ranks[weakest] == WEAKEST):
            self._ranges[weakest] = _ANY
        elif contested := [name for name in (*ranged, *needed) if name in needed and name not in self._forced]:
            name = contested[0] if contested[0] in ranged else max(contested, key=[n for n, _ in needs].count)
            asked = next(each for other, each in needs if other == name)
            self._forced[name] = f"other packages need {asked or 'another'}"
        elif blamed_names := [name for name in named if name in needed or name in self._wishes]:
            self._left_out[blamed_names[0]] = _gist(refusal)
        else:
            raise SandboxError(f"uv failed ({refusal[:300]})")

    @property
    def _short(self) -> str:
        return f"{self._python.major}.{self._python.minor}"

    def _departures(self, chosen: dict[str, Chosen]) -> Iterator[str]:
        yield from (f"{name}: left out, as {why}" for name, why in self._left_out.items() if why)
        for name, each in chosen.items():
            wishes = [want for want in self._wishes.get(name, ()) if want.origin != OURS]
            unmet = [w for w in wishes if not w.requirement.specifier.contains(each.version, prereleases=True)]
            for want in wishes:
                if (asked := canonicalize_name(want.requirement.name)) != name:
                    yield f"{asked}: gave {name} {each.version}, its twin with wheels"
                elif want in unmet:
                    first = self._wishes[name][0]
                    if first.origin == OURS and name not in self._forced:
                        why = f"that does not work on Python {self._short}"
                    elif first not in unmet and first.origin != OURS:
                        why = f"{first.origin} comes first"
                    else:
                        why = self._forced.get(name, "other requirements come first")
                    yield f"{name}: gave {each.version}, not {want.requirement.specifier} as {want.origin} asks: {why}"
            if name in self._forced and not unmet:
                yield f"{name}: gave {each.version}, though {self._forced[name]}"


def _needs(refusal: str) -> Iterator[tuple[str, SpecifierSet]]:
    for found in _NEEDED.findall(refusal):
        for name, wanted in (found[:2], found[2:]):
            with suppress(InvalidSpecifier):
                if name:
                    yield name, SpecifierSet(wanted)


def _gist(refusal: str) -> str:
    return f"uv refused it ({refusal.rpartition('cause: ')[2][:200]})"


def _floors(python: Version) -> dict[str, Version]:
    tables = _COMPATIBILITY["floors"].items()
    return {name: Version(floor) for since, each in tables if Version(since) <= python for name, floor in each.items()}


def _made_for(name: str, release: Release, python: Version) -> bool:
    return bool(release.wheels(python)) and release.version >= _floors(python).get(name, release.version)


def _applies(want: Want, python: Version) -> bool:
    versions = {"python_version": f"{python.major}.{python.minor}", "python_full_version": str(python), "extra": ""}
    try:
        return want.requirement.marker is None or want.requirement.marker.evaluate(versions)
    except (UndefinedComparison, UndefinedEnvironmentName, ValueError):
        return True


def _name(want: Want) -> str:
    name = canonicalize_name(want.requirement.name)
    return str(_COMPATIBILITY["twins"].get(name, name))


def _bounds(wanted: SpecifierSet, *operators: str) -> Iterator[Version]:
    for clause in wanted:
        if clause.operator in operators:
            with suppress(InvalidVersion):
                yield Version(clause.version.removesuffix(".*"))


def _pin(want: Want) -> Version | None:
    return next(_bounds(want.requirement.specifier, "==", "==="), None)


def _nearest(releases: list[Release], wanted: SpecifierSet) -> Release:
    """The next later release, or the next earlier one if that shares more of the version number."""
    aim = max(_bounds(wanted, "==", "===", "~=", ">=", ">"), default=None) or min(
        _bounds(wanted, "<", "<="), default=releases[-1].version
    )
    releases = [each for each in releases if each.sound] or releases
    later = [each for each in releases if each.version >= aim][:1]
    earlier = [each for each in releases if each.version < aim][-1:]
    return max(
        later + earlier, key=lambda each: (each.version.major == aim.major, each.version.release[:2] == aim.release[:2])
    )
