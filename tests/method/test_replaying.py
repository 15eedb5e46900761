import pytest
from msgspec.structs import replace

from tests.support.runs import make_run
from vulnhunt.method.contract.replaying import as_traced, judge

BENIGN, HOSTILE, _ = next(detail.receipts for detail in make_run().details if detail.receipts)
QUIET = replace(HOSTILE, failure_text_seen=False, ran_text_seen=False, exit_status=0, output="")


def crash(path, statement):
    output = f'Traceback (most recent call last):\n  File "{path}", line 3, in f\n    {statement}\nError: no\n'
    return {"exit_status": 1, "output": output}


@pytest.mark.parametrize(
    ("benign", "hostile", "answer"),
    [
        ({}, {"failure_text_seen": True}, "reproduces"),
        ({"ran_text_seen": False}, {"failure_text_seen": True}, "reproduces"),
        ({"failure_text_seen": True}, {"failure_text_seen": True}, "could_not_run"),
        ({}, {}, "fixed"),
        ({}, crash("/target/store.py", "raise ValueError(words)"), "fixed"),
        ({}, {"exit_status": 2, "ran_text_seen": True}, "fixed"),
        ({}, crash("/target/store.py", "return missing.name"), "could_not_run"),
        ({}, crash("/scratch/try.py", "raise KeyError"), "could_not_run"),
        ({}, {"exit_status": 2}, "could_not_run"),
        ({}, {"exit_status": 139, "ran_text_seen": True}, "could_not_run"),
        ({}, {"ending": "timeout"}, "could_not_run"),
        ({"ending": "out_of_memory"}, {}, "could_not_run"),
        ({"ran_text_seen": False}, {}, "could_not_run"),
        ({"exit_status": 1}, {"exit_status": 1}, "could_not_run"),
    ],
)
def test_only_a_whole_run_of_target_code_without_the_failure_is_a_fix(benign, hostile, answer):
    assert judge(replace(BENIGN, **benign), replace(QUIET, **hostile), HOSTILE, BENIGN)[0] == answer


@pytest.mark.parametrize(
    ("seen", "traced_then", "same_source", "answer"),
    [
        ("ran", True, True, "reproduces"),
        ("not_traced", True, True, "reproduces"),
        ("not_run", True, True, "could_not_run"),
        ("only_loaded", True, True, "could_not_run"),
        ("not_run", False, True, "reproduces"),
        ("not_run", True, False, "reproduces"),
    ],
)
def test_a_line_that_no_longer_runs_counts_only_where_it_was_promised(seen, traced_then, same_source, answer):
    now = replace(HOSTILE, trace=replace(HOSTILE.trace, seen=seen))
    then = HOSTILE if traced_then else replace(HOSTILE, trace=None)
    assert as_traced(now, then, same_source=same_source)[0] == answer
