"""Try a lead in the sandbox. What works becomes a reproduction; what does not becomes an exact blocker."""

import functools
import json
from importlib.resources import files
from typing import Any

import msgspec

from sandbox.interface import File, Reproduction, Toolchain
from vulnhunt.agents.interface import ToolError, Tools
from vulnhunt.analyst.interface import Lead, Place, Sink
from vulnhunt.analyst.proof import markers
from vulnhunt.analyst.proof.launches import Launch, account_pages, launches
from vulnhunt.analyst.proof.outcomes import Blocked, Report, blocked_by, confirmation, lacking
from vulnhunt.analyst.proof.shapes import Code, shapes
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.contract.submissions import Checked, Confirm
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import Source, SourceError

__all__ = ["Blocked", "is_own", "prove"]

RAN_TEXT, FAILURE_TEXT = "ENTRY POINT RAN", "BOUNDARY FAILED"
_COMMAND = "python3 /scratch/reproduce.py"
_EXPLORE = "python3 /scratch/explore.py"
_IN_A_COPY = "rm -rf /scratch/copy && cp -R . /scratch/copy && chmod -R u+w /scratch/copy && cd /scratch/copy && "
_COPY_BYTES_MAX, _COPY_FILES_MAX = 128 << 20, 20_000  # half of a default scratch
_PACKAGED = ("flask", "django", "fastapi", "starlette", "aiohttp", "tornado")
_CALLABLE = ("sql", "command", "code")  # where an argument can be seen to leave the place that it was given


async def prove(lead: Lead, tools: Tools, check: Checked) -> Confirm | Blocked:
    """A `Confirm` has worked once, and has yet to be replayed."""
    source, toolchain = tools.source, tools.briefing.toolchain
    if blocked := _foreseen(lead, tools.briefing, source):
        return blocked
    assert lead.entry_point and lead.sink and toolchain
    entry, marker = lead.entry_point, markers.markers()[lead.sink.kind]
    code = await _code(lead, entry, source)
    plan: dict[str, Any] = {
        "shapes": shapes(lead, entry, code, needs_victim=marker.needs_victim),
        "follow_links": entry.framework == "http.server",
    }
    if not plan["shapes"]:
        return Blocked(
            "The built-in analyst could not work out a request that carries this input"
            + (", and that another site could make a visitor's browser send." if marker.needs_victim else ".")
        )
    for key in ("benign", "whole", "breakouts"):
        plan[key] = markers.spelled(getattr(marker, key), code.handler + code.around)
    size = sum(each.size for each in source.files.values())
    copied = size <= _COPY_BYTES_MAX and len(source.files) <= _COPY_FILES_MAX

    failures: list[tuple[Launch, Report]] = []
    try:
        ways = await launches(entry, source)
    except SourceError as error:
        return Blocked(f"The search for the file that starts the application failed: {error}")
    for launch in ways:
        if any(each.file == launch.file and not report.start_error for each, report in failures):
            continue  # it ran as a program; imported, it might lack a guard that the program adds
        case = await _case(lead, entry, lead.sink, launch, source)
        plan["may_sign_in"] = entry.framework == "django" or bool(case["account_pages"])
        try:
            report = await _explore(case, plan, tools, copied=copied)
        except ToolError as error:
            return Blocked(f"The sandbox could not run the reproduction: {error}", "Run `vulnhunt sandbox check`.")
        if report.stopped:
            return Blocked(
                f"The sandbox stopped the trial of {launch.file} before it had a result ({report.stopped}).",
                "Audit again on a less busy machine, or raise that limit under [sandbox.limits].",
            )
        if report.effect and report.whole and entry.kind != "http":
            return Blocked(
                f"{entry.symbol} runs what it is given, which may be its purpose. "
                "Whether a caller gives it text from someone less trusted is not in this source."
            )
        if report.effect:
            reproduction = _reproduction({**case, "signed_in": report.signed_in}, report, copied=copied)
            return confirmation(lead, marker, launch, report, reproduction, check)
        failures.append((launch, report))
        if report.entered:
            break
    if not failures:
        return Blocked(f"No file was found that starts the {entry.framework} application of {entry.symbol}.")
    launch, report = max(failures, key=lambda each: each[1].entered)
    return blocked_by(report, lead.sink, marker, launch, toolchain)


def is_own(reproduction: Reproduction, lead: Lead) -> bool:
    """Whether this is today's harness, unchanged, watching this lead's sink."""
    if lead.sink is None or lead.sink.kind not in markers.markers():
        return False
    try:
        case = json.loads({file.path: file.content for file in reproduction.files}["case.json"])
        return (
            (reproduction.command, reproduction.failure_text) == (_COMMAND, FAILURE_TEXT)
            and (case["sink"], case["watcher"]) == (_place(lead.sink), markers.markers()[lead.sink.kind].watcher)
            and "functions" not in case  # an unpinned case counts an effect at any line
            and reproduction.files == _files(case)
        )
    except (LookupError, TypeError, ValueError):
        return False


def _foreseen(lead: Lead, briefing: Briefing, source: Source) -> Blocked | None:
    """What is known to stand in the way without starting a container."""
    entry, sink = lead.entry_point, lead.sink
    if lead.blocker:
        return Blocked(lead.blocker)
    if sink is None:
        return Blocked("This was found by a check of the source, for which the built-in analyst has nothing to run.")
    if entry is None:
        return Blocked("No entry point that reaches this code was found, so there is nothing to send an input to.")
    if (language := source.files[entry.range.path].language) != "python":
        return Blocked(f"The built-in analyst writes reproductions for Python only, and this is {language}.")
    if sink.kind not in markers.markers():
        return Blocked(f"The built-in analyst has no reproduction for {sink.kind} sinks.")
    if entry.kind == "message":
        return Blocked("The built-in analyst cannot send a message to this kind of handler.")
    if entry.kind != "http" and sink.kind not in _CALLABLE:
        return Blocked(f"Whether a caller gives {entry.symbol} text from someone less trusted is not in this source.")
    if briefing.toolchain is None:
        return Blocked(
            f"It was not run, because this audit has no sandbox: {briefing.no_sandbox or 'none was set up'}",
            "Audit again where `vulnhunt sandbox check` passes.",
        )
    return _unequipped(entry.framework, briefing.toolchain, source)


def _unequipped(framework: str, toolchain: Toolchain, source: Source) -> Blocked | None:
    if not any(name.startswith("python") for name, _ in toolchain.tools):
        return Blocked(f"The toolchain {toolchain.name} has no Python.", "Audit again with one that has (--toolchain).")
    installed = {name.casefold() for name, _ in toolchain.packages}
    in_target = any(f"{folder}{framework}/__init__.py" in source.files for folder in ("", "src/"))
    if framework in _PACKAGED and framework not in installed and not in_target:
        return lacking(framework, toolchain)
    return None


async def _code(lead: Lead, entry: EntryPoint, source: Source) -> Code:
    async def function_at(place: Place) -> tuple[str, ...]:
        holders = [each.range for each in source.symbols(place.file) if each.range.holds(place.file, place.line)]
        return (await source.lines(place.file))[holders[-1].first - 1 : holders[-1].last] if holders else ()

    steps = [(await source.lines(place.file))[place.line - 1] for place in reversed(lead.trace)]
    around = [line for place in reversed(lead.trace) for line in await function_at(place)]
    lines = await source.lines(entry.range.path)
    last = max((each.line for each in lead.trace if entry.range.holds(each.file, each.line)), default=entry.range.last)
    handler = [*reversed(lines[entry.range.first - 1 : last]), *lines[last : entry.range.last]]
    parts = (steps, handler, around, await function_at(lead.root_cause))
    return Code(*("\n".join(line[:500] for line in part[:2000]) for part in parts))


def _place(sink: Sink) -> dict[str, Any]:
    return {"file": sink.file, "first": sink.line, "last": sink.last_line}


async def _statement(place: Place, source: Source) -> tuple[str, int] | None:
    """The place, if it is a line that runs with each call."""
    functions = (each.range for each in source.symbols(place.file) if each.kind == "function")
    if not any(each.holds(place.file, place.line) for each in functions):
        return None
    text = (await source.lines(place.file))[place.line - 1].lstrip()
    return None if text.startswith(("@", "def ", "async def ")) else (place.file, place.line)


async def _case(lead: Lead, entry: EntryPoint, sink: Sink, launch: Launch, source: Source) -> dict[str, Any]:
    lines, symbol = entry.range, entry.symbol.partition("#")[0]
    if entry.kind == "library":  # of a public class, the method where the trace starts
        start = lead.trace[0]
        functions = (each for each in source.symbols(lines.path) if each.kind == "function")
        symbol = next((each.name for each in functions if each.range.holds(start.file, start.line)), symbol)
    return {
        "entry": {"symbol": symbol, "file": lines.path, "first": lines.first, "last": lines.last},
        "steps": list(dict.fromkeys((place.file, place.line) for place in (*lead.trace, lead.root_cause))),
        "root_cause": await _statement(lead.root_cause, source),
        "sink": _place(sink),
        "driver": "drive_http" if entry.kind == "http" else "drive_call",
        "watcher": markers.markers()[sink.kind].watcher,
        "framework": entry.framework,
        "folder": launch.folder,
        "module": launch.module,
        "as_main": launch.as_main,
        "set_up": launch.set_up,
        "account_pages": account_pages(entry, launch, source),
        "signed_in": False,
        "outside": markers.OUTSIDE,
        "port": markers.PORT,
    }


async def _explore(case: dict[str, Any], plan: dict[str, Any], tools: Tools, *, copied: bool) -> Report:
    for file in (*_files(case), _harness("explore"), File("plan.json", json.dumps(plan))):
        await tools.write_scratch(file)
    _, execution = await tools.run(_IN_A_COPY + _EXPLORE if copied else _EXPLORE)
    try:
        return msgspec.json.decode(execution.stdout, type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError):
        if execution.ending != "exited":
            return Report(stopped=execution.ending.replace("_", " "))
        last = execution.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return Report.unstarted(f"it exited with status {execution.exit_status}. {last[:300]}")


def _reproduction(case: dict[str, Any], report: Report, *, copied: bool) -> Reproduction:
    return Reproduction(
        files=_files(case),
        command=_COMMAND,
        benign_input=json.dumps(report.benign),
        hostile_input=json.dumps(report.hostile),
        ran_text=RAN_TEXT,
        failure_text=FAILURE_TEXT,
        writable_copy=copied,
    )


def _files(case: dict[str, Any]) -> tuple[File, ...]:
    """What is particular to the finding comes first."""
    driver = ("drive_http", "serve") if case["driver"] == "drive_http" else ("drive_call",)
    members = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in case.items())
    return (
        File("case.json", f"{{\n{members}\n}}\n"),
        *map(_harness, (case["watcher"], "reproduce", "observe", *driver)),
    )


@functools.cache
def _harness(name: str) -> File:
    text = files(__package__).joinpath("harness", f"{name}.py").read_text(encoding="utf-8")
    return File(f"{name}.py", text.removeprefix("# mypy: ignore-errors\n"))
