"""Choosing a version of each Python package, for projects that a strict resolver would give up on.

Old projects pin versions that have no wheel today, contradict themselves, and leave open what has since broken them.
So the first wish about a package wins, one that cannot be met gets the nearest version that can, and an open version
is the newest of the project's own time: that of its latest pin. A package gives way to pins that rank above it, by
going back to a release that accepts them; a substitute cannot, so its needs go first. Every departure is noted.
"""

import re
import tomllib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from sandbox.build.index import Index, Release, Unavailable
from sandbox.build.requirements import Want, Wants, parse

_COMPATIBILITY = tomllib.loads(files(__package__).joinpath("compatibility.toml").read_text())
PACKAGES_MAX, _ROUNDS_MAX, _THREADS = 1000, 30, 8
_STEPS_BACK_MAX, _STEP_BYTES_MAX = 24, 10 << 20  # each step is a download
_SUBSTITUTE, _PACKAGE = -1, 1000  # the ranks of what packages ask for


@dataclass
class Choice:
    wants: list[Want]
    version: Version | None = None
    wheel: Path | None = None
    declared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    substitute: bool = False


class Resolver:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._python = ".".join(map(str, index.python[:2]))
        self._markers = {"python_version": self._python, "python_full_version": ".".join(map(str, index.python))}
        self._floors = {
            name: Version(floor)
            for python, floors in _COMPATIBILITY["floors"].items()
            if Version(python) <= Version(self._python)
            for name, floor in floors.items()
        }
        self._era: datetime | None = None
        self._pins: dict[str, Want] = {}  # the manifests' own, where they can be met

    def resolve(self, wants: Wants) -> dict[str, Choice]:
        """Each round chooses anew from what the last round's choices need, until that no longer changes."""
        required = [want for want in wants.required if self._applies(want.requirement, {""})]
        locked = [want for want in wants.locked if self._applies(want.requirement, {""})]
        chosen: dict[str, Choice] = {}
        threads = ThreadPoolExecutor(_THREADS)
        try:
            for round_number in range(_ROUNDS_MAX):
                needs = self._needs(required, locked, chosen)
                if needs == {name: choice.wants for name, choice in chosen.items()}:
                    break
                names = list(needs)[:PACKAGES_MAX]
                asked = (needs[name][0].requirement.specifier for name in names)
                list(threads.map(self._index.offer_source, names, asked))
                met = {name: self._pinned(name, needs[name]) for name in names}
                self._pins = {name: needs[name][0] for name in names if met[name] and needs[name][0].rank < _PACKAGE}
                if not round_number:
                    self._era = _latest(each for name, each in met.items() if each and needs[name][0].rank >= 0)
                chosen = dict(zip(names, threads.map(self._choose, names, needs.values()), strict=True))
        finally:
            threads.shutdown(cancel_futures=True)
        for name, unmet in self._needs(required, locked, chosen).items():
            chosen.setdefault(name, Choice(unmet, notes=[f"{name}: left out, past the limit on packages"]))
        return chosen

    def _needs(self, required: list[Want], locked: list[Want], chosen: dict[str, Choice]) -> dict[str, list[Want]]:
        """By package, strongest first."""
        needs: dict[str, list[Want]] = {}
        queue, seen = list(required), set()
        for want in queue:  # grows
            if want not in needs.setdefault(name := _name(want), []):
                needs[name].append(want)
            extras = {"", *want.requirement.extras}
            if name in chosen and (key := (name, frozenset(extras))) not in seen:
                seen.add(key)
                queue += self._dependencies(name, chosen[name], extras)
        for want in locked:
            needs.get(_name(want), []).append(want)
        for wishes in needs.values():
            wishes.sort(key=lambda w: (w.rank, _pin(w) is None))
        return needs

    def _dependencies(self, name: str, choice: Choice, extras: set[str]) -> Iterator[Want]:
        for line in choice.declared:
            with suppress(ValueError):
                if self._applies(requirement := _declared(line), extras):
                    yield Want(requirement, name, _SUBSTITUTE if choice.substitute else _PACKAGE)

    def _applies(self, requirement: Requirement, extras: set[str]) -> bool:
        try:
            marker = requirement.marker
            return marker is None or any(marker.evaluate(self._markers | {"extra": extra}) for extra in extras)
        except (UndefinedComparison, UndefinedEnvironmentName, ValueError):
            return True

    def _pinned(self, name: str, wants: list[Want]) -> Release | None:
        pin = _pin(wants[0])
        return next((release for release in self._usable(name) if release.version == pin), None)

    def _usable(self, name: str) -> list[Release]:
        releases, floor = self._index.releases(name), self._floors.get(name)
        return [release for release in releases if floor is None or release.version >= floor] or releases

    def _choose(self, name: str, wants: list[Want]) -> Choice:
        fit = releases = self._usable(name)
        if not releases:
            return Choice(wants, notes=[f"{name}: left out, as the index has no wheel of it for Python {self._python}"])
        for want in wants:
            fit = _allowed(fit, want) or [_nearest(fit, want.requirement.specifier)]
        release = self._of_its_time(_sound(fit))
        substitute = not _allowed(releases, wants[0])
        try:
            if not substitute:
                release = self._giving_way(name, wants[0], release)
            wheel, declared = self._index.fetch(release)
        except Unavailable as reason:
            return Choice(wants, notes=[f"{name}: left out, as {reason}"])
        notes = list(self._departures(name, wants, release, releases))
        for line in declared:
            try:
                _declared(line)
            except ValueError as error:
                notes.append(f"{name}: one of its needs is left out, as {error}")
        return Choice(wants, release.version, wheel, declared, notes, substitute)

    def _giving_way(self, name: str, want: Want, release: Release) -> Release:
        """`release`, or an earlier one if only that accepts the pins that rank above `want`."""
        earlier = [each for each in _sound(self._usable(name)) if each.version < release.version]
        if _pin(want) is None:
            earlier = _allowed(earlier, want)
        for candidate in [release, *reversed(earlier[-_STEPS_BACK_MAX:])]:
            wheel, declared = self._index.fetch(candidate)
            if not any(
                self._clashes(need, want) for need in self._dependencies(name, Choice([], declared=declared), {""})
            ):
                return candidate
            if wheel.stat().st_size > _STEP_BYTES_MAX:
                break
        return release

    def _clashes(self, need: Want, want: Want) -> bool:
        pin = self._pins.get(_name(need))
        if pin is None or pin.rank > want.rank or (pin.rank == want.rank and _pin(want)):
            return False
        return not need.requirement.specifier.contains(str(_pin(pin)), prereleases=True)

    def _of_its_time(self, fit: list[Release]) -> Release:
        known = [each for each in fit if not (self._era and each.uploaded and each.uploaded > self._era)]
        return known[-1] if known else fit[0]

    def _departures(self, name: str, wants: list[Want], chosen: Release, releases: list[Release]) -> Iterator[str]:
        if not chosen.link.is_wheel:
            yield f"{name}: {chosen.version} has no wheel, so its source was unpacked, without its build script"
        for want in wants:
            wanted, asked = want.requirement.specifier, canonicalize_name(want.requirement.name)
            if asked != name:
                yield f"{asked}: gave {name} {chosen.version}, its twin with wheels"
            elif not _allowed([chosen], want):
                if not _allowed(releases, want):
                    why = f"no wheel of that works on Python {self._python}"
                elif want is not wants[0] and _allowed([chosen], wants[0]):
                    why = f"{wants[0].origin} comes first"
                else:
                    why = "other requirements come first"
                yield f"{name}: gave {chosen.version}, not {wanted} as {want.origin} asks: {why}"


def _declared(line: str) -> Requirement:
    """Old wheels hold versions, such as ">=7.*", that today's rules refuse. The package is needed all the same."""
    with suppress(ValueError):
        return parse(line)
    wanted, semicolon, marker = line.partition(";")
    with suppress(ValueError):
        return parse(wanted.replace(".*", "") + semicolon + marker)
    return parse(re.split(r"[(<>=!~]", wanted)[0] + semicolon + marker)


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


def _allowed(releases: list[Release], want: Want) -> list[Release]:
    return [each for each in releases if want.requirement.specifier.contains(each.version, prereleases=True)]


def _latest(pinned: Iterable[Release]) -> datetime | None:
    # Only pure wheels date a release: a compiled one for this interpreter may have come years later.
    dates = (each.uploaded for each in pinned if each.uploaded and each.link.filename.endswith("-any.whl"))
    return max(dates, default=None)


def _sound(releases: list[Release]) -> list[Release]:
    return [each for each in releases if not each.yanked and not each.version.is_prerelease] or releases


def _nearest(releases: list[Release], wanted: SpecifierSet) -> Release:
    """The next later release, or the next earlier one if that shares more of the version number."""
    aim = max(_bounds(wanted, "==", "===", "~=", ">=", ">"), default=None) or min(
        _bounds(wanted, "<", "<="), default=releases[-1].version
    )
    releases = _sound(releases)
    later = [each for each in releases if each.version >= aim][:1]
    earlier = [each for each in releases if each.version < aim][-1:]
    return max(
        later + earlier, key=lambda each: (each.version.major == aim.major, each.version.release[:2] == aim.release[:2])
    )
