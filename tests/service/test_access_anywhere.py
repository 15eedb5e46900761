"""The access rules hold for a run that another daemon accepted."""

import os
import pwd
import tempfile
from pathlib import Path

import orjson
import pytest

from tests.service.test_access import Farm, give
from tests.support.daemons import target

pytestmark = [pytest.mark.slow, pytest.mark.needs("curl")]


def test_a_run_is_its_users_by_name_through_any_daemon(database_url):
    if os.geteuid():
        pytest.skip("clients of other users need root")
    owner, other, operator = [each for each in pwd.getpwall() if each.pw_uid][:3]
    config = f'[access]\nusers = ["{owner.pw_name}", "{other.pw_name}"]\noperators = ["{operator.pw_name}"]\n'
    with tempfile.TemporaryDirectory(dir="/tmp") as one, tempfile.TemporaryDirectory(dir="/tmp") as two:
        for name in (one, two):
            Path(name).chmod(0o755)
        with Farm(one, config).serving() as first, Farm(two, config).serving() as second:
            run_id = first.accepted(owner.pw_uid, give(target(Path(one, "app")), owner.pw_uid))
            assert second.wait(run_id)["user"] == owner.pw_name
            paths = [f"/v1/audits/{run_id}{rest}" for rest in ("", "/events", "/files", "/files/REPORT.md")]
            for user, code, listed in ((owner, 200, 1), (other, 404, 0), (operator, 200, 1)):
                assert [second.ask(user.pw_uid, path)[0] for path in paths] == [code] * 4
                assert second.ask(user.pw_uid, f"{paths[0]}/cancel", {})[0] == code
                assert len(orjson.loads(second.ask(user.pw_uid, "/v1/audits")[1])) == listed
