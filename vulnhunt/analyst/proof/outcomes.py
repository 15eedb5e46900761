"""From what the harness reports to a confirmation, or to the one fact that is missing."""

import re
from typing import Any

from msgspec import Struct

from sandbox.interface import Reproduction, Toolchain
from vulnhunt.analyst.interface import Lead, Sink
from vulnhunt.analyst.proof.launches import Launch
from vulnhunt.analyst.proof.markers import Marker
from vulnhunt.analyst.proof.wording import count, cut, listing
from vulnhunt.formats.records import LEVELS, Condition, Confidence, Level, Score, Severity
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
    """What explore.py prints. It shared a process with the target, so only the replay is believed."""

    start_error: Error | None = None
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
    def unstarted(cls, why: str) -> "Report":
        return cls(start_error=Error(why))


def lacking(package: str, toolchain: Toolchain) -> Blocked:
    left_out = [each for each in toolchain.left_out if package.casefold() in each.casefold()]
    return Blocked(
        f"It could not be run, because the toolchain {toolchain.name} lacks the Python package {package}. "
        + (
            f"`vulnhunt sandbox build TARGET` reported: {'; '.join(left_out[:3])}."
            if left_out
            else "`vulnhunt sandbox build TARGET` supplies the packages that the target declares."
        ),
        "Run `vulnhunt sandbox build TARGET`, with `--with NAME` for what it does not declare, and audit again.",
    )


def blocked_by(report: Report, sink: Sink, marker: Marker, launch: Launch, toolchain: Toolchain) -> Blocked:
    error = report.start_error or report.error
    if error and error.missing:
        return lacking(error.missing.partition(".")[0], toolchain)
    if report.start_error:
        text = report.start_error.text
        # A package whose name is in the error, and which is not the version that the target asks for.
        suspects = [each for each in toolchain.left_out if re.split("[-_]", each.partition(":")[0])[-1] in text]
        if suspects:
            return Blocked(
                f"{launch.file} did not start in the sandbox: {text}. "
                f"The toolchain differs from the target's requirements: {'; '.join(suspects[:3])}.",
                "Run `vulnhunt sandbox build TARGET --unpack-sources`, which may get those versions, and audit again.",
            )
        return Blocked(f"{launch.file} did not start in the sandbox: {text}")
    place = f"{sink.file}:{sink.line}"
    who = ", as a visitor or with a dummy account" if report.signed_in else ""
    seen = f"With a benign input: {report.outcome}{f', after {error.text}' if error else ''}."
    if marker.needs_victim:
        seen += " Only what another site can make a browser send was tried, so no request had a CSRF token."
    if report.cut_short:
        seen += " The search reached its limit before every request was tried."
    if not report.entered:
        return Blocked(f"{launch.file} started, but no input that was tried got into the entry point{who}. {seen}")
    if not report.reached and sink.file.endswith(".py"):
        return Blocked(f"The entry point ran, but no input that was tried got as far as {place}{who}. {seen}")
    only = " Only SQLite is watched." if sink.kind == "sql" else ""
    return Blocked(
        f"The code ran, but {count(report.tried, 'hostile input')} had no effect that could be seen at {place}. "
        f"That does not show that none would.{only} {seen}",
        held=bool(report.held) and not (report.broke or report.cut_short or error),
    )


def confirmation(
    lead: Lead, marker: Marker, launch: Launch, report: Report, reproduction: Reproduction, check: Checked
) -> Confirm:
    assert lead.entry_point and lead.sink
    conditions = []
    likelihood, ceiling = Score("high", "One request does it, with no account."), LEVELS[-1]
    if report.signed_in:
        conditions.append(Condition("authentication_level", "Signed in, as a new dummy account with no privileges."))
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
        how = f"{'run as a program' if launch.as_main else 'imported'} with the settings in the source"
        conditions.append(Condition("system_configuration", cut(f"{launch.file} is {how}, and reached directly.")))
        if launch.set_up:
            conditions.append(Condition("data_state", f"The database is as {listing(launch.set_up)} creates it."))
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


def _lowest(*levels: Level) -> Level:
    return min(levels, key=LEVELS.index)
