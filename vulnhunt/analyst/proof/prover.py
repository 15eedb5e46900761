"""Try a lead in the sandbox. What works becomes a reproduction; what does not becomes an exact blocker."""

import json
import re
import shlex
from typing import Any

import msgspec
from msgspec.structs import replace

from sandbox.interface import File, Reproduction, Toolchain
from vulnhunt.agents.interface import ToolError, Tools
from vulnhunt.analyst.interface import Lead, Place, Sink
from vulnhunt.analyst.proof import bundle, markers
from vulnhunt.analyst.proof.bundle import harness
from vulnhunt.analyst.proof.outcomes import Blocked, Report, blocked_by, confirmation, lacking, unstarted
from vulnhunt.analyst.proof.shapes import Code, path_of, shapes
from vulnhunt.analyst.start.drafts import Drafter
from vulnhunt.analyst.start.finding import Finder, handles
from vulnhunt.formats.start import Start, Startup
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.contract.submissions import Checked, Confirm
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import Source, SourceError

__all__ = ["Blocked", "is_own", "prove"]

RAN_TEXT, FAILURE_TEXT = "ENTRY POINT RAN", "BOUNDARY FAILED"
_COMMAND = f"{bundle.PYTHON} /scratch/reproduce.py"
_PACKAGED = ("flask", "django", "fastapi", "starlette", "aiohttp", "tornado", "quart", "falcon", "bottle")
_CALLABLE = ("sql", "command", "code")  # where an argument can be seen to leave the place that it was given
_NODE = ("javascript", "typescript")
_MENDS_MAX = 6
_PATHS_MAX = 150


async def prove(lead: Lead, tools: Tools, check: Checked) -> Confirm | Blocked:
    """A `Confirm` has worked once, and has yet to be replayed."""
    if blocked := _foreseen(lead, tools.briefing, tools.source):
        return blocked
    try:
        return await _prove(lead, tools, check)
    except SourceError as error:
        return Blocked(f"The search for the file that starts the application failed: {error}")
    except ToolError as error:
        return Blocked(f"The sandbox could not run the reproduction: {error}", "Run `vulnhunt sandbox check`.")


async def _prove(lead: Lead, tools: Tools, check: Checked) -> Confirm | Blocked:
    source, toolchain = tools.source, tools.briefing.toolchain
    assert lead.entry_point and lead.sink and toolchain
    entry, marker = lead.entry_point, markers.markers()[lead.sink.kind]
    code, case = await _code(lead, entry, source), await _case(lead, entry, lead.sink, source)
    if not shapes(lead, entry, code, needs_victim=marker.needs_victim):
        return Blocked(
            "The built-in analyst could not work out a request that carries this input"
            + (", and that another site could make a visitor's browser send." if marker.needs_victim else ".")
        )
    finder = Finder(source, toolchain, tools, tools.briefing.start)
    if not (startup := await _startup(entry, case, tools, finder)):
        return Blocked(f"No file was found that starts the {entry.framework} application of {entry.symbol}.")
    if startup.error:
        return unstarted(startup, toolchain)
    report = await _explore(case, _plan(lead, entry, code, startup), startup, tools)
    # Some things are missed only when a request needs them, such as the database.
    for _ in range(_MENDS_MAX if entry.kind == "http" else 0):
        failed = report.error or not re.search(r" answered [1-4]", report.outcome)
        said = f"{report.output}\n{report.error.text if report.error else ''}"
        if report.effect or not report.entered or not failed or not (better := await finder.improve(startup, said)):
            break
        startup, report = better, await _explore(case, _plan(lead, entry, code, better), better, tools)
    if report.stopped:
        return Blocked(
            f"The sandbox stopped the trial of {entry.symbol} before it had a result ({report.stopped}).",
            "Audit again on a less busy machine, or raise that limit under [sandbox.limits].",
        )
    if report.effect and report.whole and entry.kind != "http":
        return Blocked(
            f"{entry.symbol} runs what it is given, which may be its purpose. "
            "Whether a caller gives it text from someone less trusted is not in this source."
        )
    if not report.effect:
        return blocked_by(report, lead.sink, marker, startup, toolchain, sink_is_code=case["sink_is_code"])
    reproduction = Reproduction(
        files=_files({**case, "signed_in": report.signed_in}, startup.start, startup.state),
        command=_COMMAND,
        benign_input=json.dumps(report.benign),
        hostile_input=json.dumps(report.hostile),
        ran_text=RAN_TEXT,
        failure_text=FAILURE_TEXT,
        writable_copy=bundle.is_copied(source),
    )
    return confirmation(lead, marker, startup, report, reproduction, check)


async def _startup(entry: EntryPoint, case: dict[str, Any], tools: Tools, finder: Finder) -> Startup | None:
    """The audit has usually found it already."""
    drafter = Drafter(tools.source, tools.briefing.start)
    if entry.kind != "http":
        folder, module = drafter.place(entry.range.path)
        called = module if entry.kind == "command" else f"{module}:{case['entry']['symbol']}"
        start = Start(folder=folder, command=f"python -m vulnhunt_call {shlex.quote(called)}")
        return Startup(application=entry.range.path, start=start)
    if not (application := await drafter.application(entry)):
        return None
    known = (
        each for each in tools.briefing.startups if each.application == application and (each.answer or each.error)
    )
    return next(known, None) or await finder.find(application)


def _plan(lead: Lead, entry: EntryPoint, code: Code, startup: Startup) -> dict[str, Any]:
    assert lead.sink
    marker = markers.markers()[lead.sink.kind]
    if routes := [each for each in startup.routes if handles(each, entry)]:
        others = [(each.route, each.methods) for each in routes[1:3]] + [(entry.route, ())] * bool(entry.route)
        methods = entry.methods or tuple(dict.fromkeys(method for each in routes for method in each.methods))
        entry = replace(entry, route=routes[0].route, methods=methods, other_routes=tuple(others))
    plan: dict[str, Any] = {
        "shapes": shapes(lead, entry, code, needs_victim=marker.needs_victim),
        "paths": list(dict.fromkeys(path_of(each.route) for each in routes[1:]))[:_PATHS_MAX] if routes[3:] else [],
        "follow_links": not entry.route and entry.kind == "http",
        "may_sign_in": bool(startup.accounts or startup.start.sign_in),
    }
    values = {"benign": marker.benign, "whole": marker.whole, "breakouts": marker.breakouts}
    if marker.javascript and not entry.range.path.endswith(".py"):
        values |= {"whole": marker.javascript, "breakouts": ()}
    for key, each in values.items():
        plan[key] = markers.spelled(each, code.handler + code.around, postgresql="postgresql" in startup.start.services)
    return plan


def is_own(reproduction: Reproduction, lead: Lead) -> bool:
    """Whether this is today's harness, unchanged, watching this lead's sink."""
    if lead.sink is None or lead.sink.kind not in markers.markers():
        return False
    contents = {file.path: file.content for file in reproduction.files}
    try:
        case, start = json.loads(contents["case.json"]), msgspec.json.decode(contents[bundle.START], type=Start)
        return (
            (reproduction.command, reproduction.failure_text) == (_COMMAND, FAILURE_TEXT)
            and (case["sink"], case["watcher"]) == (_place(lead.sink), markers.markers()[lead.sink.kind].watcher)
            and "functions" not in case  # an unpinned case counts an effect at any line
            and reproduction.files == _files(case, start, contents.get(bundle.STATE, ""))
        )
    except (LookupError, TypeError, ValueError, AttributeError):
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
    language = source.files[entry.range.path].language
    if language != "python" and (language not in _NODE or entry.kind != "http"):
        return Blocked(
            f"The built-in analyst writes reproductions for Python and Node servers, and this is {language}."
        )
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
    if language in _NODE and "node" not in dict(briefing.toolchain.tools):
        return Blocked(f"The toolchain {briefing.toolchain.name} has no Node.", "Run `vulnhunt sandbox build TARGET`.")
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
    return (
        None
        if text.startswith(("@", "def ", "async def ", "function ", "async function "))
        else (place.file, place.line)
    )


async def _case(lead: Lead, entry: EntryPoint, sink: Sink, source: Source) -> dict[str, Any]:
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
        "sink_is_code": source.files[sink.file].language in ("python", *_NODE),
        "calls": entry.kind != "http",
        "watcher": markers.markers()[sink.kind].watcher,
        "signed_in": False,
        "outside": markers.OUTSIDE,
        "port": markers.PORT,
    }


async def _explore(case: dict[str, Any], plan: dict[str, Any], startup: Startup, tools: Tools) -> Report:
    files = (*_files(case, startup.start, startup.state), harness("explore"), File("plan.json", json.dumps(plan)))
    execution = await bundle.run_harness(tools, tools.source, "explore.py", files)
    try:
        return msgspec.json.decode(execution.stdout, type=Report)
    except (msgspec.DecodeError, UnicodeDecodeError):
        if execution.ending != "exited":
            return Report(stopped=execution.ending.replace("_", " "))
        return Report.unstarted(
            f"it exited with status {execution.exit_status}", execution.stderr.decode(errors="replace")
        )


def _files(case: dict[str, Any], start: Start, state: str) -> tuple[File, ...]:
    """What is particular to the finding comes first."""
    members = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in case.items())
    inside = ["inside/vulnhunt_call"] * case["calls"] + ["inside/observe.js"] * (
        not case["entry"]["file"].endswith(".py")
    )
    first, *starting = bundle.starting_files(start, state)
    judging = map(harness, (case["watcher"], "reproduce", "observe", *inside))
    return File("case.json", f"{{\n{members}\n}}\n"), first, *judging, *starting
