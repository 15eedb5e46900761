"""One defect through a real git history, with the built-in analyst and the real sandbox."""

import pytest

from tests.support.repositories import FIXED, SERVER, STORE, Repository, compared, replayed

pytestmark = pytest.mark.docker

MOVED = '"""Notes."""\n\n# Kept in memory.\n'


def test_a_defect_keeps_its_fingerprint_until_it_is_fixed_and_when_it_returns(tmp_path):
    repo = Repository(tmp_path)
    first = previous = repo.audit(sandbox=True)
    fingerprint = first.detail.fingerprint
    assert (first.verdicts, first.detail.prior_status) == (["confirmed"], "none")

    def step(prior_status, place):
        nonlocal previous
        run = repo.audit("--fail-on", "high", sandbox=True)
        assert (run.code, run.verdicts, run.fates) == (1, ["confirmed"], [])
        assert (run.detail.fingerprint, run.detail.prior_status) == (fingerprint, prior_status)
        assert (run.detail.anchor.file, run.detail.anchor.line) == place
        assert compared(first, run) == ["still_present"]
        assert replayed(first.id, "--against", repo.root) == (1, ["reproduces"])
        previous, before = run, previous
        return compared(before, run)

    repo.commit({"tools/clock.py": "def later(hours):\n    return hours + 2\n"})
    assert step("prior_confirmed_same_source", ("store.py", 8)) == ["still_present"]
    assert previous.detail.finders == ()

    repo.commit({"store.py": MOVED + STORE, "server.py": MOVED + SERVER})
    assert step("prior_confirmed_changed_source", ("store.py", 11)) == ["still_present"]
    assert previous.unit("store.py").prior_status == "prior_confirmed_changed_source"

    repo.commit({"notes.py": MOVED + STORE, "server.py": SERVER.replace("store", "notes")}, remove=["store.py"])
    assert step("prior_confirmed_changed_source", ("notes.py", 11)) == ["still_present"]

    repo.commit({"notes.py": MOVED + FIXED})
    fixed = repo.audit("--fail-on", "high", sandbox=True)
    assert (fixed.code, fixed.verdicts, fixed.fates) == (0, [], ["fixed"])
    assert fixed.metadata.earlier[0].fingerprint == fingerprint
    assert fixed.unit("notes.py").prior_status == "prior_confirmed_changed_source"
    assert compared(previous, fixed) == compared(first, fixed) == ["fixed"]
    assert replayed(first.id, "--against", repo.root) == (0, ["fixed"])
    previous = fixed

    repo.commit({"notes.py": STORE})
    assert step("prior_confirmed_changed_source", ("notes.py", 8)) == ["new"]
