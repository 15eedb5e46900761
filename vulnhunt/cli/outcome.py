"""What the gate's judgement means for the exit code, and the few lines that say why."""

from collections.abc import Iterator, Sequence

from vulnhunt.cli.console import Exit, err
from vulnhunt.formats.terms import one_line, some
from vulnhunt.method.gate import OUTCOMES, Judgement, Outcome, Result, Threshold

_ROWS_MAX = 5
_TARGETS_MAX = 5
_EXITS: dict[Outcome, Exit] = {
    "incomplete": Exit.INCOMPLETE,
    "met": Exit.FOUND,
    "sandbox_failed": Exit.SANDBOX,
    "undecided": Exit.INCOMPLETE,
    "passed": Exit.OK,
}
_HEADS: dict[Outcome, str] = {
    "incomplete": "cannot be judged, because the audit is incomplete",
    "met": "is met",
    "sandbox_failed": "cannot be judged, because the sandbox did not work throughout (see `vulnhunt sandbox check`)",
    "undecided": "cannot be decided",
    "passed": "is passed",
}


def exit_code(judgements: Sequence[Judgement]) -> Exit:
    return _EXITS[min((each.outcome for each in judgements), key=OUTCOMES.index)]


def explain(judged: Sequence[tuple[str, Judgement]], threshold: Threshold) -> None:
    """Each judgement comes with the name of its repository."""
    failed = [each for each in judged if each[1].outcome != "passed"]
    if not failed:
        err.print(f"\n--fail-on {threshold} {_HEADS['passed']}.")
    for repo, judgement in sorted(failed, key=lambda each: OUTCOMES.index(each[1].outcome))[:_TARGETS_MAX]:
        where = f"In {one_line(repo)}, " if len(judged) > 1 else ""
        err.print(f"\n{where}--fail-on {threshold} {_HEADS[judgement.outcome]}.", style="bold red")
        for head, rows, advice in _reasons(judgement):
            if rows:
                more = [f"and {len(rows) - _ROWS_MAX:,} more in the report"] if rows[_ROWS_MAX:] else []
                err.print("\n".join([head, *(f"  - {one_line(row)[:300]}" for row in rows[:_ROWS_MAX] + more), advice]))
    if failed[_TARGETS_MAX:]:
        err.print(f"\n{len(failed) - _TARGETS_MAX:,} more targets did not pass either.")


def _reasons(judgement: Judgement) -> Iterator[tuple[str, list[str], str]]:
    yield (
        "These results meet it:",
        [_row(each) for each in judgement.met],
        "Fix each, or dismiss it with `vulnhunt triage TARGET FINGERPRINT`.",
    )
    yield (
        "These alerts of another scanner got no verdict:",
        [f"{each.tool} {each.rule} at {each.file}:{each.line}" for each in judgement.alerts],
        "Fix each, dismiss it in that scanner, or name a --model to judge it.",
    )
    yield (
        "These leads may be that severe, and could not be run:",
        [_row(each) for each in judgement.unproved],
        "Fix or triage each. NEEDS-VALIDATION.md says what kept it from running; --confirmed-only lets leads pass.",
    )
    yield (
        "This application code was not examined:",
        [f"{some(each.paths, 3)}: {each.why}" for each in judgement.unexamined],
        "Have it examined, or leave it out with --exclude or a --project file.",
    )


def _row(result: Result) -> str:
    grade = result.severity or (f"{result.urgency.priority} lead" if result.urgency else "lead")
    age = "new" if result.is_new else "known"
    return f"{age} {grade}: {result.title[:100]} at {result.file}:{result.line} ({result.fingerprint})"
