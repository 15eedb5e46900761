"""From what the harness reports to a confirmation, or to the one fact that is missing."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from sandbox.interface import Reproduction, Toolchain
from vulnhunt.analyst.interface import Lead, Sink
from vulnhunt.analyst.proof.markers import Marker
from vulnhunt.analyst.proof.wording import count, cut, listing
from vulnhunt.analyst.start.finding import error_in
from vulnhunt.analyst.start.mending import missing_package
from vulnhunt.formats.records import LEVELS, Condition, Confidence, Level, Score, Severity
from vulnhunt.formats.start import Startup
from vulnhunt.method.contract.submissions import Checked, Confirm

_TRY_IT = "Try it on a local copy with dummy data, or audit with a model as the verifier (--verifier-model)."


class Blocked(Struct, frozen=True):
    reason: str
    remedy: str = _TRY_IT
    held: bool = False  # hostile input was seen to arrive at the sink, and did nothing there


class Error(Struct, frozen=True):
    text: str
    missing: str | None = None  # the module that could not be imported


class Report(Struct, frozen=True, kw_only=True):
    """What explore.py prints. It shared a sandbox with the target, so only the replay is believed."""

    start_error: Error | None = None
    output: str = ""  # the end of what the application printed
    stopped: str = ""  # by which of the sandbox's limits
    entered: bool = False
    reached: bool = False
    outcome: str = ""  # of the benign input that came furthest
    error: Error | None = None
    tried: int = 0
    held: int = 0  # hostile inputs that the sink was seen to take without an error
    broke: int = 0  # and those that got to the sink and raised one
    cut_short: bool = False
    signed_in: bool = False
    effect: str = ""
    whole: bool = False
    benign: dict[str, Any] | None = None
    hostile: dict[str, Any] | None = None

    @classmethod
    def unstarted(cls, why: str, output: str) -> "Report":
        return cls(start_error=Error(why), output=output)


def lacking(package: str, toolchain: Toolchain) -> Blocked:
    left_out = [each for each in toolchain.left_out if package.casefold() in each.casefold()]
    return Blocked(
        f"It could not be run, because the toolchain {toolchain.name} lacks the package {package}. "
        + (
            f"`vulnhunt sandbox build TARGET` reported: {'; '.join(left_out[:3])}."
            if left_out
            else "`vulnhunt sandbox build TARGET` supplies the packages that the target declares."
        ),
        "Run `vulnhunt sandbox build TARGET`, with `--with NAME` for what it does not declare, and audit again.",
    )


def unstarted(startup: Startup, toolchain: Toolchain) -> Blocked:
    if startup.missing:
        return lacking(startup.missing, toolchain)
    said = f"{startup.name} did not start in the sandbox: {startup.error}"
    # A package whose name is in the error, and which is not the version that the target asks for.
    if suspects := [
        each for each in toolchain.left_out if re.split("[-_]", each.partition(":")[0])[-1] in startup.error
    ]:
        said += f". The toolchain differs from the target's requirements: {'; '.join(suspects[:3])}."
    return Blocked(said, f"`vulnhunt sandbox try TARGET` shows its output. {startup.advice}".strip())


def blocked_by(
    report: Report, sink: Sink, marker: Marker, startup: Startup, toolchain: Toolchain, *, sink_is_code: bool
) -> Blocked:
    error = report.error
    if report.start_error:
        said = error_in(report.output) or report.start_error.text
        return unstarted(replace(startup, error=said, missing=missing_package(report.output)), toolchain)
    if error and error.missing:
        return lacking(error.missing.partition(".")[0], toolchain)
    place = f"{sink.file}:{sink.line}"
    who = ", as a visitor or with a dummy account" if report.signed_in else ""
    seen = f"With a benign input: {report.outcome}{f', after {error.text}' if error else ''}."
    if marker.needs_victim:
        seen += " Only what another site can make a browser send was tried, so no request had a CSRF token."
    if report.cut_short:
        seen += " The search reached its limit before every request was tried."
    if not report.entered:
        return Blocked(f"{startup.name} started, but no input that was tried got into the entry point{who}. {seen}")
    if not report.reached and sink_is_code:
        return Blocked(f"The entry point ran, but no input that was tried got as far as {place}{who}. {seen}")
    only = " Only SQLite and PostgreSQL are watched." if sink.kind == "sql" else ""
    return Blocked(
        f"The code ran, but {count(report.tried, 'hostile input')} had no effect that could be seen at {place}. "
        f"That does not show that none would.{only} {seen}",
        held=bool(report.held) and not (report.broke or report.cut_short or error),
    )


def confirmation(
    lead: Lead, marker: Marker, startup: Startup, report: Report, reproduction: Reproduction, check: Checked
) -> Confirm:
    assert lead.entry_point and lead.sink
    conditions = []
    likelihood, ceiling = Score("high", "One request does it, with no account."), LEVELS[-1]
    if report.signed_in:
        given = startup.start.accounts
        who = f"the project file's account {given[0].name}" if given else "a new dummy account with no privileges"
        conditions.append(Condition("authentication_level", cut(f"Signed in, as {who}.")))
        likelihood, ceiling = Score("medium", "One request does it, from any ordinary account."), "high"
    if marker.needs_victim:
        conditions.append(Condition("user_interaction", "The victim follows a link or opens a page of the attacker's."))
        likelihood = Score("medium", "A victim's browser must send the request.")
    if lead.entry_point.kind != "http":
        text = f"The argument of {lead.entry_point.symbol} comes from someone less trusted than its caller."
        conditions.append(Condition("environmental_dependency", cut(text)))
        likelihood = Score("low", "It depends on a caller that is not in this source.")
        ceiling = "medium" if lead.entry_point.kind == "library" else "low"
    else:
        conditions += _how_it_ran(startup)
    impact = _lowest(lead.severity, marker.impact)
    return Confirm(
        checks=(check,),
        reproduction=reproduction,
        observed_result=cut(f"At {lead.sink.file}:{lead.sink.line}, {report.effect}"),
        intended_behavior=cut(lead.intended),
        conditions=tuple(conditions),
        fix=cut(lead.fix),
        regression_case=cut(lead.regression),
        severity=Severity(likelihood, Score(impact, marker.shows), _lowest(impact, ceiling)),
        confidence=Confidence("high", "The effect was seen at this sink, and a benign input did not cause it."),
    )


def _how_it_ran(startup: Startup) -> Iterator[Condition]:
    start = startup.start
    how = f"by `{start.command}`" if start.command else f"by importing {start.app}"
    chosen = {"repository": "", "project": ", as the project file says", "model": ", as a model proposed"}[
        startup.origin
    ]
    beside = f" {listing(start.services)} ran beside it." if start.services else ""
    text = f"{startup.name} is started {how}{chosen}, with the settings in the source, and reached directly.{beside}"
    yield Condition("system_configuration", cut(text))
    if startup.invented:
        values = ", ".join(f"{name}={cut(start.env.get(name, ''), 30)}" for name in startup.invented)
        values = values if len(values) < 1900 else ", ".join(startup.invented)
        yield Condition("system_configuration", cut(f"These variables were made up so that it would run: {values}."))
    if start.absent:
        text = f"It ran without {listing(start.absent, 20)}. Nothing of theirs was used, but nor did their import act."
        yield Condition("environmental_dependency", cut(text))
    if given := [name for name in start.env if name not in startup.invented]:
        yield Condition("system_configuration", cut(f"The project file sets {listing(given, 100)}."))
    if steps := [*(f"`{each}`" for each in start.setup), *(f"the form at {each.path}" for each in start.forms)]:
        yield Condition("data_state", cut(f"Its data is as left by {listing(steps, 20)}."))


def _lowest(*levels: Level) -> Level:
    return min(levels, key=LEVELS.index)
