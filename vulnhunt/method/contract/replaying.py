"""What a reproduction's trials say when it is run again. One that merely broke is never `fixed`."""

import re
from typing import Literal, TypeAlias

from sandbox.interface import Receipt, Trace

Answer: TypeAlias = Literal["reproduces", "fixed", "could_not_run"]

_STILL = "The hostile input still makes the boundary fail."
_NOT_THE_PROGRAMS_OWN = 126  # from here on, the shell or a signal gave the status
_TRACEBACK = "Traceback (most recent call last):"
_FRAME = re.compile(r'^ +File "(.*)", line \d+.*\n(.*)', re.MULTILINE)
_IN_TARGET = ("/target/", "/scratch/target/")


def judge(benign: Receipt, hostile: Receipt, hostile_then: Receipt, benign_then: Receipt) -> tuple[Answer, str]:
    """`fixed` holds only once `shows_target_ran` agrees."""
    if benign.failure_text_seen:
        return "could_not_run", "The failure text appears with the benign input too, so it shows nothing."
    if hostile.failure_text_seen:
        return "reproduces", _STILL
    for trial in (benign, hostile):
        if trial.ending != "exited":
            return "could_not_run", f"The {trial.trial} trial was cut short ({trial.ending.replace('_', ' ')})."
    if not benign.ran_text_seen:
        return "could_not_run", f"The benign input did not show that target code ran. {_last_words(benign)}"
    if benign.exit_status not in (0, benign_then.exit_status):
        return "could_not_run", f"The benign input no longer works. {_last_words(benign)}"
    if _broke(hostile, usual=(0, benign.exit_status, hostile_then.exit_status)):
        return "could_not_run", f"The hostile trial broke. {_last_words(hostile)}"
    return "fixed", "Target code ran, and the hostile input no longer makes the boundary fail."


def as_traced(hostile: Receipt, hostile_then: Receipt, *, same_source: bool) -> tuple[Answer, str]:
    """Of a trial that showed the failure. Changed source may fail at another line, and older receipts promised less."""
    match hostile.trace:
        case Trace(file, line, "not_run" | "only_loaded"):
            doubt = f"The root cause at {file}:{line} was not seen to run, other than by loading its file."
            if same_source and hostile_then.trace:
                return "could_not_run", f"The failure text appeared. {doubt}"
            note = f"{doubt} Read the reproduction before you rely on it."
        case Trace(file, line, "ran" | "ran_on_load"):
            note = f"The root cause at {file}:{line} ran."
        case Trace(why=why):
            note = f"It was not traced: {why}."
        case _:
            note = "It was not traced: the root cause's statement is no longer in the source."
    echo = " The failure text is part of the input, so an echo would show it too." * hostile.failure_text_in_input
    return "reproduces", f"{_STILL} {note}{echo}"


def _broke(hostile: Receipt, usual: tuple[int | None, ...]) -> bool:
    """A target that refuses the input on purpose is not a broken reproduction."""
    if _TRACEBACK in hostile.output and (frames := _FRAME.findall(hostile.output)):
        path, statement = frames[-1]
        return not (path.startswith(_IN_TARGET) and statement.lstrip().startswith("raise"))
    if hostile.exit_status in usual:
        return False
    return not hostile.ran_text_seen or (hostile.exit_status or 0) >= _NOT_THE_PROGRAMS_OWN


def shows_target_ran(benign: Receipt, emptied: Receipt) -> bool:
    """Whether the benign trial goes otherwise with the traced files emptied. A script can swallow an import error."""
    return emptied.ending == "exited" and (not emptied.ran_text_seen or emptied.exit_status != benign.exit_status)


def _last_words(receipt: Receipt) -> str:
    last = receipt.output.strip().rpartition("\n")[2][:300]
    return f"It ended with status {receipt.exit_status}{f': {last}' if last else '.'}"
