"""An agent's first message: its assignment, and the source that it would otherwise spend turns fetching."""

import re
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from vulnhunt.agents import digest, listings
from vulnhunt.agents.dependencies import dependencies
from vulnhunt.agents.interface import AgentFailed, Tools
from vulnhunt.agents.reader import Reader, merged, plain_path
from vulnhunt.agents.texts import phrase, render, span
from vulnhunt.formats.start import STARTING_FOLDER
from vulnhunt.formats.terms import one_line, visible
from vulnhunt.method.contract import assignments
from vulnhunt.method.contract.submissions import Confirm
from vulnhunt.method.planning.planner import AUDITED
from vulnhunt.method.target.classes import AttackClass, Library
from vulnhunt.method.target.fingerprints import enclosing
from vulnhunt.method.target.lines import Lines, is_under
from vulnhunt.method.target.survey import Diff, Range
from vulnhunt.models.pricing import size

_MANIFEST = re.compile(
    r"readme(\.\w+)?|pyproject\.toml|setup\.(py|cfg)|requirements[\w.-]*\.txt|pipfile|package\.json|go\.mod|cargo\.toml"
    r"|pom\.xml|build\.gradle(\.kts)?|gemfile|composer\.json|[\w.-]+\.csproj|mix\.exs|cmakelists\.txt|makefile"
    r"|dockerfile|(docker-)?compose\.ya?ml|procfile",
    re.IGNORECASE,
)
_MANIFESTS_MAX = 12
_MANIFEST_LINES = 80
_HEAD_LINES = 40
_SYMBOL_LINES_MAX = 200
_LIST_BYTES = 12_000
_POINTER_BYTES = 6_000
_RECON_SOURCE_BYTES = 48_000
_CHANGE_LIST_BYTES = 1_500
_CHANGE_SOURCE_BYTES = 4_000
_LEDGER_BYTES = 60_000
_CITED_BYTES = 60_000
_DEPENDENCY_BYTES = 6_000  # and a fifth as much as the units' own source
_OUTPUT_CHARS = 4_000
_ROOM = "They are left out for room."


class Opening:
    """Writes one first message within `free_bytes`, keeping part of them for what the agent reads next."""

    def __init__(self, tools: Tools, reader: Reader, free_bytes: int) -> None:
        self._source = tools.source
        self._scope = tuple(map(plain_path, tools.briefing.scope)) or ("",)
        self._reader = reader
        self._free = free_bytes

    async def shared(self, assignment: assignments.Assignment) -> str:
        """The start of the message, where others of the role get the same. Source is kept out of the system prompt."""
        match assignment:
            case assignments.Reconnoitre(path=path):
                diff = self._source.manifest.diff
                return await (self._change(diff) if diff and not path else self._overview(plain_path(path)))
            case assignments.Criticise():
                return self._critic(assignment)
        return ""

    async def of(
        self, assignment: assignments.Assignment, library: Library, unshared: Mapping[str, AttackClass]
    ) -> str:
        """The rest of the message. `unshared` holds the classes whose text is not in the shared prefix."""
        match assignment:
            case assignments.Reconnoitre():
                return render("reconnoitre", it=assignment, task=phrase("topics", assignment.topic))
            case assignments.HuntUnits():
                return await self._hunt(assignment, library, unshared)
            case assignments.Criticise():
                return phrase("critics", "final" if assignment.final else "first")
            case assignments.Validate():
                kept = assignment.artifacts
                artifacts = [(path, self._output(text, len(kept))) for path, text in kept]
                return await self._cited(render("validate", it=assignment, artifacts=artifacts), assignment)
            case assignments.ReviewRecord():
                receipts = [(each, self._output(each.output, 3)) for each in assignment.receipts]
                return await self._cited(
                    render("review", it=self._without_starting(assignment), receipts=receipts), assignment
                )

    def _without_starting(self, it: assignments.ReviewRecord) -> assignments.ReviewRecord:
        """The files that start the application were not the verifier's work, and would fill the reviewer's context."""
        if not isinstance(it.verdict, Confirm):
            return it
        made = it.verdict.reproduction
        made = replace(made, files=tuple(each for each in made.files if not re.match(STARTING_FOLDER, each.path)))
        return replace(it, verdict=replace(it.verdict, reproduction=made))

    async def question(self, question: str) -> str:
        return _joined(render("question", question=question), await self._overview(""))

    async def _change(self, diff: Diff) -> str:
        """Four agents that each began with the whole target would cost more than the hunt of a small change."""
        list_bytes = self._share(_CHANGE_LIST_BYTES, 0.05)
        changes = [*map(span, diff.changed), *(f"{visible(path)} (deleted)" for path in diff.deleted)]
        lists = render(
            "change",
            changes=listings.capped(changes, list_bytes, _ROOM),
            entry_points=listings.entry_points(self._source, self._scope, list_bytes),
        )
        handed = await self._reader.hand([self._manifests()[:4]], self._share(_CHANGE_SOURCE_BYTES, 0.35))
        return _joined(lists, render("source", text=handed, remaining=""))

    def _manifests(self) -> list[Range]:
        own = (each for each in self._source.files.values() if each.purpose not in ("test", "vendored"))
        named = [each for each in own if _MANIFEST.fullmatch(each.path.rpartition("/")[2])]
        named.sort(key=lambda each: each.path.count("/"))
        return [Range(each.path, 1, _MANIFEST_LINES) for each in named[:_MANIFESTS_MAX]]

    async def _overview(self, under: str) -> str:
        places = (under,) if under else self._scope
        files = self._source.files.values()
        list_bytes = self._share(_LIST_BYTES, 0.15)
        lists = render(
            "overview",
            files=listings.list_files(self._source, under, list_bytes),
            entry_points=listings.entry_points(self._source, places, list_bytes),
        )
        manifests = self._manifests()
        code = [each for each in files if each.purpose == "code" and _within(each.path, places)]
        source_bytes = self._share(_RECON_SOURCE_BYTES, 0.35)
        choices = [manifests, manifests[:4]]
        if sum(each.size for each in code) < source_bytes:
            choices.insert(0, [*manifests, *(Range(each.path, 1, each.lines) for each in code)])
        handed = await self._reader.hand(choices, source_bytes)
        return _joined(lists, render("source", text=handed, remaining=""))

    async def _hunt(self, it: assignments.HuntUnits, library: Library, unshared: Mapping[str, AttackClass]) -> str:
        ids = dict.fromkeys(unit.attack_class for unit in it.units)
        files = {each.partition("#")[0] for each in ids}
        head = render(
            "hunt",
            domains=[domain for file, domain in library.companions.items() if file in files],
            classes=[unshared[each] for each in ids if each in unshared],
            groups=[(digest.surface(group[0]), group) for group in digest.by_surface(it.units)],
            skip=self._pointers(it.skip),
            hints=self._pointers(it.hints),
            peers=digest.peers(it.peers, self._share(_POINTER_BYTES // 2, 0.03)),
        )
        ranges = list({each for unit in it.units for each in unit.ranges})
        free = self._free - size(head)
        choices = [[*ranges, *self._heads(ranges)], ranges]
        if not await self._reader.fits(ranges, self._up_front(head)):
            choices = [await self._whole_units(it, self._up_front(head)) or await self._whole_units(it, free)]
        if ranges and not choices[0]:
            raise AgentFailed(
                "failed",
                "the model's context is too small for the source of any of these units. Use a model with more "
                "context and set its context_tokens, or name fewer files with --scope.",
            )
        text = await self._with_source(head, choices, ranges, self._free)
        return _joined(text, await self._dependencies(it, size(text) - size(head), self._up_front(text) // 2))

    async def _dependencies(self, it: assignments.HuntUnits, source_bytes: int, room: int) -> str:
        ranges = Lines(each for unit in it.units for each in unit.ranges).ranges()
        bytes_left = min(_DEPENDENCY_BYTES + source_bytes // 5, room)
        taken, left = list[Range](), list[str]()
        for each in await dependencies(self._source, ranges):
            new = Lines(taken).lacks(self._reader.shown.lacks([each]))
            if (cost := await self._reader.cost(new)) <= bytes_left:
                taken += new
                bytes_left -= cost
            else:
                left.append(span(each))
        # Gaps are not bridged, since the lines in them may have been shown.
        text = "\n".join([await self._reader.serve(each) for each in merged(taken, gap=0)])
        return render("dependencies", text=text, left=listings.capped(left, self._share(1_000, 0.02), _ROOM))

    async def _whole_units(self, it: assignments.HuntUnits, bytes_max: int) -> list[Range]:
        """The source of as many units as fit, since part of a unit cannot cover it."""
        taken: list[Range] = []
        for ranges in dict.fromkeys(unit.ranges for unit in it.units):
            if await self._reader.fits([*taken, *ranges], bytes_max):
                taken += ranges
        return taken

    def _critic(self, it: assignments.Criticise) -> str:
        ledger, shortened = digest.ledger(it.units, self._share(_LEDGER_BYTES, 0.45))
        owned = {each.path for unit in it.units for each in unit.ranges}
        unowned = [
            f"{visible(path)} ({file.lines} lines)"
            for path, file in self._source.files.items()
            if file.lines and file.purpose in AUDITED and path not in owned and _within(path, self._scope)
        ]
        notes = [one_line(f"{at}. {each.where} {each.note[:300]}") for at, each in enumerate(it.notes, 1)]
        return render(
            "criticise",
            notes=listings.capped(notes, self._share(_LIST_BYTES, 0.1), _ROOM),
            it=it,
            ledger=ledger,
            shortened=shortened,
            candidates=self._pointers(it.candidates, _LIST_BYTES, 0.1),
            unowned=listings.capped(unowned, self._share(_POINTER_BYTES, 0.05), "Use list_files."),
        )

    async def _cited(self, head: str, it: assignments.Validate | assignments.ReviewRecord) -> str:
        claim = it.claim
        lists = {name: self._pointers(getattr(it, name)) for name in ("other_ways", "known", "confirmed")}
        head = _joined(head, render("known", has_places=bool(claim.places), **lists))

        def around(lines: int) -> list[Range]:
            return [Range(cite.file, cite.line - lines, cite.line + lines) for cite in claim.cites]

        found = (enclosing(self._source.symbols(cite.file), cite.line) for cite in claim.cites)
        symbols = [each.range for each in found if each and each.range.lines <= _SYMBOL_LINES_MAX]
        files = (self._source.files[cite.file] for cite in claim.cites)
        short = [Range(each.path, 1, each.lines) for each in files if each.lines <= _SYMBOL_LINES_MAX]
        choices = [
            [*short, *symbols, *around(15), *self._heads(around(0))],
            [*symbols, *around(2)],
            around(2),
            around(0),
        ]
        return await self._with_source(head, choices, around(0), _CITED_BYTES)

    async def _with_source(self, head: str, choices: list[list[Range]], needed: list[Range], bytes_max: int) -> str:
        text = await self._reader.hand(choices, min(bytes_max, self._up_front(head)))
        left = [span(each) for each in self._reader.shown.lacks(merged(needed, gap=0))]
        remaining = listings.capped(left, self._share(_POINTER_BYTES, 0.05), _ROOM)
        return _joined(head, render("source", text=text, remaining=remaining))

    def _up_front(self, head: str) -> int:
        return (self._free - size(head)) * 3 // 4

    def _heads(self, ranges: Iterable[Range]) -> list[Range]:
        """What precedes each file's first definition: the imports that say what its names mean."""
        return [
            Range(path, 1, min([_HEAD_LINES, *(each.range.first - 1 for each in self._source.symbols(path))]))
            for path in {each.path for each in ranges}
        ]

    def _pointers(
        self, pointers: Iterable[assignments.Pointer], most: int = _POINTER_BYTES, share: float = 0.05
    ) -> str:
        lines = [f"- {visible(each.file)}:{each.line} {one_line(each.text)[:300]}" for each in pointers]
        return listings.capped(lines, self._share(most, share), _ROOM)

    def _output(self, text: str, among: int) -> str:
        half = max(100, self._share(_OUTPUT_CHARS, 0.2 / among) // 2)
        return text if len(text) <= 2 * half else f"{text[:half]}\n[{len(text) - 2 * half} left out]\n{text[-half:]}"

    def _share(self, bytes_max: int, share: float) -> int:
        return min(bytes_max, int(self._free * share))


def _within(path: str, places: Iterable[str]) -> bool:
    return any(is_under(path, place) for place in places)


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))
