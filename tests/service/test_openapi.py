"""The daemon keeps to the description that it serves, whatever it is sent.

For a longer search, set OPENAPI_EXAMPLES, and OPENAPI_POSTGRES for the other store.
"""

import os
import socket
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import requests
import schemathesis
import urllib3
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from tests.support.daemons import Installation, target
from vulnhunt.service.api import Api
from vulnhunt.service.openapi import OPERATIONS

pytestmark = pytest.mark.slow

CHECKS = [
    not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]


class ToSocket(requests.adapters.HTTPAdapter):
    """Whatever address a request has, it goes to the daemon."""

    def __init__(self, path):
        class Connection(urllib3.connection.HTTPConnection):
            def _new_conn(self):
                (connection := socket.socket(socket.AF_UNIX)).connect(str(path))
                return connection

        super().__init__()
        self.pool = urllib3.HTTPConnectionPool("localhost")
        self.pool.ConnectionCls = Connection

    def get_connection_with_tls_context(self, *_, **__):
        return self.pool


@pytest.fixture(scope="module")
def daemon(request):
    """It takes no target but its own, and no git host."""
    config = '[access]\nroots = ["app"]\ngit_hosts = []\n'
    if os.environ.get("OPENAPI_POSTGRES"):
        config += f'[database]\nurl = "{request.getfixturevalue("postgres").new_database()}"\n'
    with tempfile.TemporaryDirectory(dir="/tmp") as name, Installation(name, config).serving() as daemon:
        daemon.app = target(Path(name, "app"))
        daemon.run_id = daemon.wait(daemon.submit(daemon.app))["run_id"]
        (daemon.finding,) = daemon.get("/v1/findings")
        daemon.schema = schemathesis.openapi.from_dict(daemon.get("/v1/openapi.json"))
        with requests.Session() as daemon.session:
            daemon.session.trust_env = False
            daemon.session.adapters = {"": ToSocket(daemon.socket)}
            yield daemon


def check(daemon, case):
    return case.call_and_validate(base_url="http://localhost", session=daemon.session, checks=CHECKS)


def real(daemon, route):
    """What makes the route succeed."""
    terms = {"target": daemon.app, "state": "open", "reason": "It is real."}
    bodies = {
        "POST /v1/audits": {"target": daemon.app, "no_sandbox": True, "profile": "quick", "skip_unchanged": True},
        "POST /v1/triage": terms | {"fingerprint": daemon.finding["fingerprint"]},
        "POST /v1/decisions": terms | {"names": [daemon.finding["fingerprint"]]},
        "PUT /v1/targets": {"name": "list", "targets": [{"target": "/gone", "refused": "It is gone."}]},
    }
    values = {"id": daemon.finding["id"] if "findings" in route else daemon.run_id, "path": "REPORT.md", "name": "a"}
    found = {"path_parameters": {name: value for name, value in values.items() if f"{{{name}}}" in route}}
    return found | ({"body": bodies[route], "media_type": "application/json"} if route in bodies else {})


def test_the_description_is_valid_and_has_every_route(daemon):
    daemon.schema.validate()
    routes = Api(mock.Mock(), mock.Mock(), mock.Mock())._routes
    described = [route.replace("{", "").replace("}", "").split() for route in OPERATIONS]
    for pattern, methods in routes:
        assert {method for method, path in described if pattern.fullmatch(path)} == set(methods), pattern


@pytest.mark.parametrize("route", OPERATIONS)
def test_no_request_gets_a_server_error_or_an_answer_that_breaks_the_description(daemon, route):
    method, path = route.split()
    operation = daemon.schema[path][method]
    status = check(daemon, operation.Case(**real(daemon, route))).status_code
    assert status == OPERATIONS[route].status or "/hosts/" in route  # there is no such host

    modes = [operation.as_strategy(generation_mode=schemathesis.GenerationMode.POSITIVE)]
    if OPERATIONS[route].query or OPERATIONS[route].body:
        modes.append(operation.as_strategy(generation_mode=schemathesis.GenerationMode.NEGATIVE))

    @settings(max_examples=int(os.environ.get("OPENAPI_EXAMPLES", 20)), phases=[Phase.generate])
    @given(st.one_of(modes), st.booleans())
    def holds(case, is_known):
        if is_known:  # or nearly all would stop at a run or a target that does not exist
            case.path_parameters = real(daemon, route)["path_parameters"] | {
                "path": case.path_parameters.get("path", "")
            }
            if isinstance(case.body, dict) and "target" in case.body and route != "POST /v1/audits":
                case.body["target"] = daemon.app
        check(daemon, case)

    holds()
