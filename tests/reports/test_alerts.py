import gzip
import json
import tracemalloc
from pathlib import Path

import pytest

from vulnhunt.errors import InputError
from vulnhunt.reports.alerts import read_alerts

SCANS = Path(__file__).with_name("scans")
SEMGREP = (SCANS / "semgrep.sarif").read_bytes()
ODD = "old code/café 100%.py"
FILES = {"app.py", "shop/orders.py", "shop/app.py", "shop/api/views.py", "a%20b.py", ODD}


def read(content):
    return read_alerts(content, "scan.sarif", FILES, "/srv/store")


def result(uri="app.py", line=3, base=None, **more):
    place = {"artifactLocation": {"uri": uri, "uriBaseId": base}, "region": {"startLine": line}}
    return {"ruleId": "r", "message": {"text": "Look."}, "locations": [{"physicalLocation": place}], **more}


def log(*results, rules=(), **more):
    run = {"tool": {"driver": {"name": "scanner", "rules": rules}}, "results": results, **more}
    return json.dumps({"version": "2.1.0", "runs": [run]}).encode()


def test_real_semgrep_output_with_its_unescaped_uri_and_a_suppressed_alert():
    assert [(each.tool, each.rule, each.file, each.line, each.cwe, each.outcome) for each in read(SEMGREP)] == [
        ("Semgrep OSS", "eval-call", ODD, 2, 95, ""),
        ("Semgrep OSS", "shell-true", "shop/orders.py", 10, 78, ""),
        ("Semgrep OSS", "eval-call", "shop/orders.py", 14, 95, ""),
    ]


def test_real_bandit_output():
    alerts = read((SCANS / "bandit.sarif").read_bytes())
    assert [(each.rule, each.file, each.line, each.cwe, each.outcome) for each in alerts] == [
        ("B307", ODD, 2, 78, ""),
        ("B404", "shop/orders.py", 2, 78, ""),
        ("B608", "shop/orders.py", 6, 89, ""),
        ("B602", "shop/orders.py", 10, 78, ""),
        ("B307", "shop/orders.py", 14, 78, ""),
    ]
    assert alerts[2].message.startswith("Possible SQL injection")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_as_windows_saves_it(encoding):
    assert read(SEMGREP.decode().encode(encoding)) == read(SEMGREP)


@pytest.mark.parametrize(
    ("uri", "file"),
    [
        ("./shop/app.py", "shop/app.py"),
        ("/srv/store/shop/app.py", "shop/app.py"),
        ("file:///srv/store/app.py", "app.py"),
        ("file://localhost/srv/store/app.py", "app.py"),
        ("file:///home/runner/work/store/store/shop/app.py", "shop/app.py"),
        ("/src/app.py", "app.py"),
        ("store/app.py", "app.py"),
        ("../store/shop/app.py", "shop/app.py"),
        ("api/views.py", "shop/api/views.py"),
        (".\\shop\\app.py", "shop/app.py"),
        ("C:\\work\\store\\shop\\app.py", "shop/app.py"),
        ("file:///c%3A/work/shop/app.py", "shop/app.py"),
        ("old%20code/cafe%CC%81%20100%25.py", ODD),
        ("a%20b.py", "a%20b.py"),
        ("gone/app.py", None),
        ("views.py", None),
        ("/usr/lib/python3/dist-packages/flask/app.py", None),
        ("../../etc/passwd", None),
    ],
)
def test_a_uri_is_placed_in_the_target_or_kept_with_a_reason(uri, file):
    (alert,) = read(log(result(uri)))
    assert (alert.file, bool(alert.outcome)) == (file or uri, file is None)


def test_one_scan_has_one_root():
    uris = ("/ci/job/shop/orders.py", "/ci/job/app.py", "/ci/job/gone/app.py", "/opt/tool/app.py")
    alerts = read(log(*map(result, uris)))
    assert [alert.file for alert in alerts if not alert.outcome] == ["shop/orders.py", "app.py"]
    assert [alert.file for alert in read(log(result("app.py"), result("orders.py")))] == [
        "shop/app.py",
        "shop/orders.py",
    ]


def test_bases_chain_and_a_loop_ends():
    bases = {"SHOP": {"uri": "shop/", "uriBaseId": "ROOT"}, "ROOT": {"uri": "file:///ci/"}}
    bases["LOOP"] = {"uri": "x/", "uriBaseId": "LOOP"}
    chained, looped = read(log(result(base="SHOP"), result(base="LOOP"), originalUriBaseIds=bases))
    assert chained.file == "shop/app.py" and looped.outcome


def test_files_rules_and_messages_given_by_reference():
    place = {"physicalLocation": {"artifactLocation": {"index": 0}, "region": {"startLine": 4}}}
    rule = {"id": "py/sql", "messageStrings": {"m": {"text": "{0} reaches {{sql}}"}}, "properties": {"cwe": 89}}
    indirect = {
        "rule": {"index": 0, "toolComponent": {"index": 0}},
        "message": {"id": "m", "arguments": ["name"]},
        "locations": [place],
    }
    tool = {"driver": {"name": "scanner"}, "extensions": [{"rules": [rule]}]}
    (alert,) = read(log(indirect, tool=tool, artifacts=[{"location": {"uri": "app.py"}}]))
    assert (alert.rule, alert.file, alert.line, alert.message, alert.cwe) == (
        "py/sql",
        "app.py",
        4,
        "name reaches {sql}",
        89,
    )


@pytest.mark.parametrize(
    ("rule", "cwe"),
    [
        ({"properties": {"tags": ["security", "external/cwe/cwe-079"]}}, 79),
        ({"properties": {"cwe": ["CWE-22: Traversal"]}}, 22),
        ({"relationships": [{"target": {"id": "502", "toolComponent": {"name": "CWE"}}}]}, 502),
        ({"relationships": [{"target": {"id": "3", "toolComponent": {"name": "OWASP"}}}]}, None),
        ({"properties": {"tags": [None, {}]}}, None),
    ],
)
def test_the_weakness_comes_from_tags_or_relationships(rule, cwe):
    assert read(log(result(), rules=[{"id": "r", **rule}]))[0].cwe == cwe


def test_no_alert_is_dropped():
    odd = ({}, result(line=None), result(line=-1), result(kind="pass"), result(baselineState="absent"))
    outcomes = [alert.outcome for alert in read(log(*odd))]
    for outcome, word in zip(outcomes, ("no file", "no line", "no line", "passed", "gone"), strict=True):
        assert word in outcome
    assert read(log()) == ()


def test_a_scanners_text_is_one_short_safe_line():
    (alert,) = read(log(result("\x1b[2J", message={"text": "a\n\x1b[2J" + "x" * 9999}, ruleId="\u202e")))
    assert (alert.file + alert.message + alert.rule).isprintable() and len(alert.message) < 1100


BAD = {
    "is empty": b" ",
    "not valid JSON": SEMGREP[:-9],
    "is compressed": gzip.compress(SEMGREP),
    "not UTF-8": SEMGREP.decode().encode("latin-1"),
    "not SARIF: it has no": b'{"version": "1.189.0", "results": []}',
    "not SARIF 2.1.0: Expected `object`": b"[]",
    "is SARIF 1.0.0": b'{"version": "1.0.0", "runs": [{}]}',
    "holds 0 scans": b'{"version": "2.1.0", "runs": []}',
    r"results\[0\].locations": log({"locations": 3}),
    "scan failed": log(invocations=[{"executionSuccessful": False}]),
    "did not run": log(results=None),
    "nested too deeply": b'{"a":' * 100_000,
    "the limit is 100,000": log(*[{}] * 100_001),
}


@pytest.mark.parametrize(("message", "content"), BAD.items(), ids=BAD)
def test_a_file_that_cannot_be_used_is_never_read_as_no_alerts(message, content):
    with pytest.raises(InputError, match=f"scan.sarif .*{message}"):
        read(content)


def test_a_huge_file_is_refused_unread():
    with pytest.raises(InputError, match="128 MiB"):
        read(bytes((128 << 20) + 1))


@pytest.mark.parametrize(
    ("where", "item"), [("results", "{}"), ("results", '{"note": 12}'), ("artifacts", "{}"), ("runs", "{}")]
)
def test_millions_of_empty_items_are_refused_within_a_small_multiple_of_the_files_size(where, item):
    many = ",".join([item] * (15_000_000 // (len(item) + 1))).encode()
    content = b'{"runs": [%b]}' % many if where == "runs" else log(**{where: ["many"]}).replace(b'"many"', many)
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            read(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * len(content)
