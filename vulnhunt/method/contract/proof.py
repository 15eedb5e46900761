"""The three trials that a reproduction must pass before anything is called confirmed."""

from collections.abc import Iterable, Sequence

from sandbox.interface import File, Receipt, Reproduction, Trial

BENIGN, HOSTILE, EMPTIED = "benign", "hostile", "emptied"

# In a zero-length module `from app import view` fails, which would let a script import the target and then print
# its own proof. Here every import succeeds and gives None, so only really using the target's code stops the script.
_EMPTY_PYTHON = "def __getattr__(name):\n    if name.startswith('__'):\n        raise AttributeError(name)\n"


def trials(reproduction: Reproduction, traced_files: Iterable[str]) -> tuple[Trial, ...]:
    emptied = tuple(File(path, _EMPTY_PYTHON if path.endswith(".py") else "") for path in sorted(set(traced_files)))
    return (
        Trial(name=BENIGN, input=reproduction.benign_input),
        Trial(name=HOSTILE, input=reproduction.hostile_input),
        Trial(name=EMPTIED, input=reproduction.hostile_input, replaced=emptied),
    )


def shortfalls(receipts: Sequence[Receipt]) -> tuple[str, ...]:
    """Why these receipts prove nothing; empty if they prove the defect."""
    if tuple(receipt.trial for receipt in receipts) != (BENIGN, HOSTILE, EMPTIED):
        return ("a confirmed finding needs one receipt for each of the three trials",)
    benign, hostile, emptied = receipts
    failed = {
        "with the benign input, ran_text did not appear": not benign.ran_text_seen,
        "with the benign input, failure_text appeared": benign.failure_text_seen,
        "with the hostile input, failure_text did not appear": not hostile.failure_text_seen,
        "with the traced files emptied, failure_text still appeared, so it does not come from the target's code": (
            emptied.failure_text_seen
        ),
        "the benign and the hostile input are the same": benign.input_sha256 == hostile.input_sha256,
        "a control trial was cut short, so the absence of failure_text shows nothing": any(
            receipt.ending != "exited" for receipt in (benign, emptied)
        ),
    }
    return tuple(reason for reason, holds in failed.items() if holds)
