"""`vulnhunt ui` on a real daemon, through HTTP and through Chromium."""

import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.daemons import SOURCE, Installation, browsable

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>'\"><b id=planted>"
HOSTILE = SOURCE.replace("SELECT *", "SELECT '</code><script>window.planted = 1</script>'")
PLACES = "[...document.querySelectorAll('tbody .wide code')].map(each => each.textContent)"
PLANTED = "Boolean(window.planted || document.querySelector('#planted, img'))"


@pytest.fixture(scope="module")
def farm():
    with tempfile.TemporaryDirectory(dir="/tmp") as name, Installation(name).serving() as farm:
        (root := Path(name, "shop")).mkdir()
        (root / f"{MARKUP}.py").write_text(HOSTILE)
        (root / "plain.py").write_text(SOURCE)
        (root / "ping.php").write_text("<?php system($_GET['host']);\n")
        farm.wait(farm.submit(str(root)))
        yield farm


@pytest.fixture(scope="module")
def address(farm):
    with browsable(farm.command("ui")) as address:
        yield address


@pytest.fixture
def web(address):
    with httpx.Client(base_url=address, trust_env=False, timeout=90) as client:
        yield client


def finding(farm, file):
    every = farm.get("/v1/findings?state=open&state=accepted&state=false-positive")
    return next(each for each in every if each["file"] == file)


def enter(tab):
    with tab.loading():
        tab.press("Enter")


def test_a_hostile_finding_is_filtered_opened_and_triaged_by_keyboard(farm, address, tab):
    tab.open(f"{address}findings")
    assert sorted(tab.js(PLACES)) == [f"{MARKUP}.py:10", "plain.py:10"]
    tab.type(f"/{MARKUP}")
    enter(tab)
    assert tab.js(PLACES) == [f"{MARKUP}.py:10"] and not tab.js(PLANTED)

    tab.type("j")
    enter(tab)
    assert "</code><script>window.planted" in tab.js("document.querySelector('figure.source').textContent")
    assert not tab.js(PLANTED) and not tab.complaints
    assert all(each.startswith((address, "data:")) for each in tab.requests)

    tab.type(f"a{MARKUP}")
    enter(tab)
    decided = finding(farm, f"{MARKUP}.py")
    assert (decided["state"], decided["triage"]["reason"]) == ("accepted", MARKUP)
    assert MARKUP in tab.js("document.querySelector('#history').textContent") and not tab.js(PLANTED)
    tab.open(f"{address}decisions")
    assert MARKUP in tab.js("document.body.textContent") and not tab.js(PLANTED)

    tab.open(f"{address}findings?state=accepted")
    tab.type("joIt is real.")
    enter(tab)
    assert tab.js(PLACES) == [] and finding(farm, f"{MARKUP}.py")["state"] == "open"
    tab.open(address)
    assert f"{MARKUP}.py:10" in tab.js(PLACES) and not tab.js(PLANTED) and not tab.complaints


def test_what_nobody_looked_at_stands_beside_what_was_found(web):
    for page in ("", "findings", "findings?cwe=1"):
        assert "1 with application code that nobody examined" in web.get(page).text
    assert "ping.php" in web.get("repos").text


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://evil.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Host": "evil.example"},
        {"Host": "127.0.0.1.evil.example"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_origin_or_host_name_is_refused(farm, web, headers):
    form = {"ids": finding(farm, "plain.py")["id"], "state": "accepted", "reason": "Forged."}
    assert web.get("findings", headers=headers).status_code == 403
    assert web.post("decisions", data=form, headers=headers).status_code == 403
    assert finding(farm, "plain.py")["state"] == "open"


def test_a_request_without_the_token_is_refused(address, web):
    root = address.removesuffix(urlsplit(address).path)
    for url in (root, f"{root}/findings", f"{root}/ui.js", f"{root}/é/", f"{address[:-2]}/", f"{address[:-1]}x/"):
        answer = web.get(url)
        assert answer.status_code == 403 and urlsplit(address).path not in answer.text


def test_bad_input_gets_a_page_that_names_the_cause(farm, web):
    known = finding(farm, "plain.py")["id"]
    for answer, status, cause in (
        (web.get("findings?since=soon"), 400, "$.since"),
        (web.get("findings?grade=P9"), 400, "P9"),
        (web.get("findings?repo=nowhere"), 404, "nowhere"),
        (web.get("findings/0123456789abcdef"), 404, "0123456789abcdef"),
        (web.get("elsewhere"), 404, "no such page"),
        (web.post("decisions", data={"state": "accepted", "reason": "Why."}), 400, "No finding was selected"),
        (web.post("decisions", data={"ids": known, "state": "accepted"}), 400, "`reason`"),
        (web.post("decisions", data={"ids": known, "reason": "x" * 110_000}), 400, "too long"),
    ):
        assert answer.status_code == status and cause in answer.text, cause


def test_a_port_in_use_is_a_usage_error(farm, address):
    done = farm.run("ui", "--port", urlsplit(address).port)
    assert done.returncode == 2 and "--port" in done.stderr
