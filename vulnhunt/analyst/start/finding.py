"""Try the drafts of a way to start in the sandbox, and mend each from its errors, until a real request is answered."""

import base64
import hashlib
import json
import lzma
import re
from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sandbox.interface import Execution, File, Toolchain
from vulnhunt.analyst.proof.bundle import Sandbox, harness, run_harness, starting_files
from vulnhunt.analyst.proof.wording import cut
from vulnhunt.analyst.start.drafts import Drafter
from vulnhunt.analyst.start.mending import Mender, missing_package
from vulnhunt.analyst.start.variables import examples_in, is_switch
from vulnhunt.formats.start import Route, Start, Startup
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import Source

APPLICATIONS_MAX = 12
TRIES_MAX = 30
_RESULT = "/scratch/trial/result.json"
_RESULT_BYTES_MAX = 1 << 20
_STATE_BYTES_MAX = 40 << 20
_OUTPUT_CHARS = 2000
_HOLDS_SECRET = "[start] holds a secret of the source, so no reproduction will be accepted. Set a dummy one in `setup`."
_ERROR_LINE = re.compile(r"(?m)^(?:[\w.]*(?:Error|Exception|Configured)\b.*|.*: not found)$")


class _Result(Struct, frozen=True, kw_only=True):
    """What attempt.py says. The target could have written it, and gains nothing: a proof is replayed."""

    start: Start
    error: str = ""
    output: str = ""
    answer: str = ""
    accounts: int = 0
    routes: tuple[Route, ...] | None = None
    state: str = ""
    failed_step: str = ""
    stopped: bool = False  # by one of the sandbox's limits


async def applications(drafter: Drafter, entries: Iterable[EntryPoint]) -> dict[str, list[EntryPoint]]:
    """The HTTP entry points by the application that they belong to, the largest first."""
    found: dict[str, list[EntryPoint]] = {}
    for entry in entries:
        if entry.kind == "http" and (name := await drafter.application(entry)):
            found.setdefault(name, []).append(entry)
    return dict(sorted(found.items(), key=lambda each: -len(each[1])))


def handles(route: Route, entry: EntryPoint) -> bool:
    return route.file == entry.range.path and route.name in entry.symbol.partition("#")[0].split(".")


class Finder:
    """For one application. `tell` hears of each try that failed."""

    def __init__(
        self,
        source: Source,
        toolchain: Toolchain,
        sandbox: Sandbox,
        given: Start | None,
        tell: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._source, self._toolchain, self._sandbox, self._tell = source, toolchain, sandbox, tell
        self._drafter = Drafter(source, given)
        self._tries = 0
        self._mender: Mender | None = None

    async def find(self, application: str, earlier: Iterable[Startup] = ()) -> Startup:
        drafts = await self._drafter.drafts((await self._open(application))[0])
        basis = hashlib.sha256(msgspec.json.encode(drafts)).hexdigest()[:16]
        best = Startup(application=application, start=Start(), error="no way to start it was found")
        for each in earlier:
            if (each.application, each.basis) == (application, basis) and each.answer:
                found = await self._startup(application, await self._attempt(each.start))
                if found.answer:
                    return replace(found, basis=basis, origin=each.origin)
        ranked: list[tuple[tuple[bool, ...], Startup]] = []
        for draft in drafts:
            # Imported, a program that has run might lack a guard that it adds.
            if draft.app and any(each.answer and _is_program_of(each.start, draft) for _, each in ranked):
                continue
            result = await self._mended(draft)
            serves = result.routes is None or any(
                handles(one, other) for one in result.routes for other in self._entries
            )
            found = await self._startup(application, result)
            ranked.append(((bool(found.answer), bool(found.answer) and serves, bool(found.missing)), found))
            if ranked[-1][0][1] or result.stopped or self._tries >= TRIES_MAX:
                break
        return replace(max(ranked, key=lambda each: each[0])[1] if ranked else best, basis=basis)

    async def improve(self, startup: Startup, output: str) -> Startup | None:
        """A better way, if a request has failed for a reason that can be mended."""
        await self._open(startup.application)
        if not (start := (await self._open_mender()).mended(startup.start, output)):
            return None
        found = await self._startup(startup.application, await self._mended(start))
        return replace(found, origin=startup.origin) if found.answer else None

    async def prove(self, failed: Startup, proposal: Start) -> Startup:
        """Try what a model has proposed, less any variable that may switch a control off."""
        await self._open(failed.application)
        env = {name: value for name, value in proposal.env.items() if not is_switch(name)}
        inline = re.findall(r"(\w+)=", " ".join((proposal.command, *proposal.setup)))
        if not any(is_switch(name) for name in inline if name.isupper()):
            given = self._given.env if self._given else {}
            found = await self._startup(failed.application, await self._mended(replace(proposal, env=env | given)))
            failed = replace(found, basis=failed.basis) if found.answer else failed
        return replace(failed, origin="model")

    async def _open(self, application: str) -> list[EntryPoint]:
        source = self._source
        self._entries = (await applications(self._drafter, source.survey.entry_points))[application]
        self._given = self._drafter.given_for(self._entries[0])
        secrets = source.survey.secrets
        self._masker = Masker.among(source.files).with_secrets(
            secrets, {each.path: await source.lines(each.path) for each in secrets}
        )
        return self._entries

    async def _open_mender(self) -> Mender:
        self._mender = self._mender or Mender(
            self._source, self._toolchain, await examples_in(self._source, self._masker)
        )
        return self._mender

    async def _mended(self, start: Start) -> _Result:
        answered = None
        while True:
            result = await self._attempt(start)
            if result.stopped or (not result.error and " answered 5" not in result.answer):
                return result
            answered = answered if result.error else result
            better = (await self._open_mender()).mended(start, result.output)
            if not better and result.failed_step and result.failed_step not in (self._given or Start()).setup:
                better = replace(start, setup=tuple(each for each in start.setup if each != result.failed_step))
            self._tell(self._masker.text(f"{start.command or start.app}: {_reason(result)}"))
            if not better or self._tries >= TRIES_MAX:
                return answered or result
            start = better

    async def _attempt(self, start: Start) -> _Result:
        """Each step is a command of its own, so each has the sandbox's whole time limit."""
        self._tries += 1
        routes = [Route("", "", each.route, each.methods) for each in self._entries if each.route]
        files = [
            *starting_files(start, ""),
            harness("attempt"),
            File("routes.json", json.dumps(msgspec.to_builtins(routes))),
        ]
        for number, step in enumerate((*start.setup, "")):
            program = f"attempt.py {f'set-up {number}' if step else 'serve'} && wc -c <{_RESULT} && cat {_RESULT}"
            execution = await run_harness(self._sandbox, self._source, program, () if number else files)
            result = await self._result(start, execution)
            if result.error:
                return replace(result, start=start, failed_step=step)
        return result

    async def _result(self, start: Start, execution: Execution) -> _Result:
        if execution.ending != "exited":
            _, log = await self._sandbox.run(f"tail -c {_OUTPUT_CHARS} /scratch/.application/output")
            error = f"the sandbox stopped it ({execution.ending.replace('_', ' ')})"
            return _Result(start=start, error=error, output=log.stdout.decode(errors="replace"), stopped=True)
        size, _, text = execution.stdout.partition(b"\n")
        while size.isdigit() and len(text) < int(size) <= _RESULT_BYTES_MAX:  # more than one command may print
            _, more = await self._sandbox.run(f"tail -c +{len(text) + 1} {_RESULT} | head -c 1048576")
            if not more.stdout:
                break
            text += more.stdout
        try:
            return msgspec.json.decode(text, type=_Result)
        except (msgspec.DecodeError, UnicodeDecodeError):
            output = execution.stderr.decode(errors="replace")
            return _Result(start=start, error=f"the attempt ended with status {execution.exit_status}", output=output)

    async def _startup(self, application: str, result: _Result) -> Startup:
        start, given = result.start, self._given
        found = Startup(
            application=application,
            start=start,
            origin="project" if given else "repository",
            invented=tuple(name for name in start.env if not given or name not in given.env),
            output=self._masker.text(result.output)[-_OUTPUT_CHARS:],
        )
        if result.error:
            slow = "Use a less busy machine, or raise that limit under [sandbox.limits]."
            advice = slow if result.stopped else (await self._open_mender()).advice(start, result.output)
            return replace(
                found, error=self._masker.text(_reason(result)), missing=missing_package(result.output), advice=advice
            )
        return replace(
            found,
            answer=cut(result.answer, 100) or "it answered",
            accounts=result.accounts,
            advice=_HOLDS_SECRET * self._masker.holds_distinctive(msgspec.json.encode(start).decode()),
            routes=_unforeseen(result.routes or (), self._entries),
            state=result.state if _is_shareable(result.state, self._masker) else "",
        )


def error_in(output: str) -> str:
    """The line that most likely says why a program ended."""
    return cut((_ERROR_LINE.findall(output) or output.strip().split("\n"))[-1], 2000)


def _reason(result: _Result) -> str:
    said = "" if result.stopped else error_in(result.output)
    if re.search(r"validation errors? for", said):
        said += ": " + ", ".join(re.findall(r"(?m)^(\w+)\n  \S", result.output.rpartition(said)[2]))
    plain = result.error.startswith("it ended") and _ERROR_LINE.search(result.output)
    return cut(said if plain else ": ".join(filter(None, (result.error or result.answer, said))))


def _is_program_of(program: Start, imported: Start) -> bool:
    return program.folder == imported.folder and program.command in (
        f"python {imported.app}.py",
        f"python -m {imported.app}",
    )


def _unforeseen(routes: Sequence[Route], entries: Sequence[EntryPoint]) -> tuple[Route, ...]:
    files = {each.file for each in routes}
    known = [(each, {each.route, *dict(each.other_routes)}) for each in entries if each.range.path in files]
    return tuple(each for each in routes if any(handles(each, entry) and each.route not in own for entry, own in known))


def _is_shareable(state: str, masker: Masker) -> bool:
    """A reproduction holds the state, and no reproduction may hold a secret of the source."""
    unpacker = lzma.LZMADecompressor(memlimit=_STATE_BYTES_MAX)
    try:
        content = unpacker.decompress(base64.b64decode(state), _STATE_BYTES_MAX)
    except (ValueError, lzma.LZMAError):
        return False
    return unpacker.eof and not masker.holds_distinctive(content.decode("latin-1"))
