import pytest
from msgspec.structs import replace

from tests.support.folders import edit_json, write_foreign
from tests.support.repositories import SUSPECTS, Repository, vulnhunt

pytestmark = pytest.mark.slow


def test_a_prior_that_validate_rejects_is_left_out_with_a_notice(tmp_path):
    repo = Repository(tmp_path)
    first = repo.audit("--repo-id", "elsewhere", model=SUSPECTS)
    (lead,) = first.run.findings
    unlooked = {name: tuple(replace(each, line=1) for each in getattr(lead, name)) for name in ("trace", "evidence")}
    invalid = [
        write_foreign(tmp_path / "line-1", replace(first.run, findings=(replace(lead, **unlooked),))),
        write_foreign(tmp_path / "on-no-unit", replace(first.run, findings=(replace(lead, fingerprint="other"),))),
        first.folder,
    ]
    edit_json(first.folder / "findings.json", lambda findings: findings[0].update(title="Edited"))
    assert [vulnhunt("validate", folder).code for folder in invalid] == [1, 1, 1]
    valid = write_foreign(tmp_path / "valid", first.run)

    run = repo.audit(*(each for folder in (*invalid, valid) for each in ("--prior", folder)))
    assert run.metadata.prior_run_paths == (str(valid),)
    assert [sum(f"{folder} " in notice for notice in run.metadata.notices) for folder in invalid] == [1, 1, 1]
    assert [record.fingerprint for record in run.run.findings] == [lead.fingerprint]
