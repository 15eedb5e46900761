"""The three trials that a reproduction must pass before anything is called confirmed."""

from collections.abc import Iterable, Sequence

from sandbox.interface import File, Line, Receipt, Reproduction, Trace, Trial, Watch
from vulnhunt.method.contract.submissions import Claim

BENIGN, HOSTILE, EMPTIED = "benign", "hostile", "emptied"

# In a zero-length module `from app import view` fails, which would let a script import the target and then print
# its own proof. Here every import succeeds and gives None, so only really using the target's code stops the script.
_EMPTY_PYTHON = "def __getattr__(name):\n    if name.startswith('__'):\n        raise AttributeError(name)\n"
_ECHO = (
    "failure_text is part of the hostile input, so any echo would show it (use a value that the target computes or "
    "holds; where the echo is the defect, include the target's own text around it)"
)


def trials(reproduction: Reproduction, traced_files: Iterable[str]) -> tuple[Trial, ...]:
    emptied = tuple(File(path, _EMPTY_PYTHON if path.endswith(".py") else "") for path in sorted(set(traced_files)))
    return (
        Trial(name=BENIGN, input=reproduction.benign_input),
        Trial(name=HOSTILE, input=reproduction.hostile_input),
        Trial(name=EMPTIED, input=reproduction.hostile_input, replaced=emptied),
    )


def watch(claim: Claim) -> Watch:
    cause, *steps = (Line(cite.file, cite.line) for cite in claim.traced)
    return Watch(cause, tuple(steps))


def shortfalls(receipts: Sequence[Receipt], cause: Line | None = None) -> tuple[str, ...]:
    """Why these receipts prove nothing; empty if they prove the defect.

    New receipts must have watched the root cause, `cause`. Stored ones may be from a version that watched nothing.
    """
    if tuple(receipt.trial for receipt in receipts) != (BENIGN, HOSTILE, EMPTIED):
        return ("a confirmed finding needs one receipt for each of the three trials",)
    benign, hostile, emptied = receipts
    watched = hostile.trace and Line(hostile.trace.file, hostile.trace.line)
    failed = {
        "with the benign input, ran_text did not appear": not benign.ran_text_seen,
        "with the benign input, failure_text appeared": benign.failure_text_seen,
        "with the hostile input, failure_text did not appear": not hostile.failure_text_seen,
        "with the traced files emptied, failure_text still appeared, so it does not come from the target's code": (
            emptied.failure_text_seen
        ),
        "the hostile trial did not watch the root cause's line": cause is not None and watched != cause,
        unseen(hostile): bool(unseen(hostile)),
        _ECHO: hostile.failure_text_in_input,
        "the benign and the hostile input are the same": benign.input_sha256 == hostile.input_sha256,
        "a control trial was cut short, so the absence of failure_text shows nothing": any(
            receipt.ending != "exited" for receipt in (benign, emptied)
        ),
    }
    return tuple(reason for reason, holds in failed.items() if holds)


def unseen(hostile: Receipt) -> str:
    """What the broker's tracing should have seen and did not. Empty if nothing."""
    match hostile.trace:
        case Trace(file, line, "not_run"):
            return (
                f"with the hostile input, the root cause at {file}:{line} was not seen to run (importing its file is "
                "not enough, and a copy of the file does not count: use writable_copy)"
            )
        case Trace(file, line, "only_loaded"):
            return (
                f"with the hostile input, the root cause at {file}:{line} ran, as it does whenever its file is loaded, "
                "but no line of the trace that is inside a function was seen to run"
            )
    return ""
