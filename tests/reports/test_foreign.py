import codecs
import json

import pytest

from tests.support.folders import edit_json, write_foreign, write_run
from tests.support.runs import make_refused_run, make_run
from vulnhunt.errors import InputError
from vulnhunt.reports.foreign import read_earlier

RUN = make_run()
COMMIT = "9fceb02d0ae598e95dc970b74767f19372d61af8"


def test_our_own_run_is_read_whole(tmp_path):
    assert read_earlier(write_run(tmp_path, RUN)) == RUN


@pytest.mark.parametrize("run", [make_refused_run(), make_run(run_status="in_progress")])
def test_our_own_run_with_no_ledger_is_not_empty_coverage(tmp_path, run):
    with pytest.raises(InputError, match="has no ledger"):
        read_earlier(write_run(tmp_path, run))


def test_the_skills_run_has_findings_and_a_ledger_but_no_evidence(tmp_path):
    run = read_earlier(write_foreign(tmp_path, RUN, scope_paths=["."]))
    assert (run.findings, run.ledger, run.details, run.files) == (RUN.findings, RUN.ledger, (), ())
    assert (run.metadata.run_status, run.metadata.partial, run.metadata.notices) == ("complete", False, ())


def test_a_bom_extra_keys_any_order_and_windows_paths_lose_nothing(tmp_path):
    write_foreign(tmp_path, RUN)
    edit_json(tmp_path / "coverage-ledger.json", lambda units: (units.reverse(), units[0].update(notes=[None])))
    text = (tmp_path / "findings.json").read_text().replace('"notes/views/', r'".\\notes\\views\\')
    (tmp_path / "findings.json").write_bytes(codecs.BOM_UTF8 + text.replace('"line":9', '"line":9.0').encode())
    run = read_earlier(tmp_path)
    assert (run.findings, run.ledger, run.metadata.notices) == (RUN.findings, RUN.ledger, ())


@pytest.mark.parametrize(
    ("stated", "commit", "dirty"),
    [
        (COMMIT, COMMIT, False),
        (f"{COMMIT[:7]} (worktree dirty)", COMMIT[:7], True),
        (f"{COMMIT}; dirty=false", COMMIT, False),
        ({"commit": COMMIT, "dirty": True}, COMMIT, True),
        ({"sha": COMMIT}, COMMIT, False),
        ({"commit": None}, None, False),
        (f"no-vcs:sha256:{COMMIT}", None, False),
        (None, None, False),
    ],
)
def test_source_ref_in_its_spellings(tmp_path, stated, commit, dirty):
    ref = read_earlier(write_foreign(tmp_path, RUN, source_ref=stated)).metadata.source_ref
    assert (ref.commit, ref.dirty) == (commit, dirty)


def test_metadata_as_models_write_it(tmp_path):
    stated = {"target": "C:\\src\\notes", "scope_paths": ["api\\v1\\"], "agents_spent": {"recon": 4}, "budget": "none"}
    stated |= {"companions_selected": ["CLIENT-SIDE.md"], "run_status": "incomplete", "incomplete_reason": "no_node"}
    metadata = read_earlier(write_foreign(tmp_path, RUN, **stated)).metadata
    assert (metadata.scope_paths, metadata.selected_companion_files) == (("api/v1",), ("CLIENT-SIDE.md",))
    assert (metadata.run_status, metadata.incomplete_detail, metadata.partial) == ("incomplete", "no_node", True)


def test_with_no_metadata_a_run_is_not_taken_for_complete(tmp_path):
    (write_foreign(tmp_path, RUN) / "run-metadata.json").unlink()
    metadata = read_earlier(tmp_path).metadata
    assert (metadata.run_status, metadata.partial) == ("incomplete", True)


def test_units_that_break_the_format_are_left_out_and_counted(tmp_path):
    write_foreign(tmp_path, RUN)
    edit_json(tmp_path / "coverage-ledger.json", lambda units: (units[2].update(wave=0), units.append(units[0])))
    run = read_earlier(tmp_path)
    assert run.ledger == RUN.ledger[:2] + RUN.ledger[3:]
    assert "2 of the 37" in run.metadata.notices[0] and "$[2].wave" in run.metadata.notices[0]


@pytest.mark.parametrize(
    ("name", "document", "message"),
    [
        ("findings.json", [{"verdict": "rejected", "reason": "No."}], "older findings format"),
        ("findings.json", {"findings": [], "summary": ""}, 'unrelated format.*"findings", "summary"'),
        ("findings.json", [{"id": "F-1", "severity": "high"}], "unrelated format"),
        ("coverage-ledger.json", {"units": []}, "unrelated format"),
        ("coverage-ledger.json", [{"id": "a", "status": "covered"}], "unrelated format"),
        ("coverage-ledger.json", [{"coverage_id": "a", "status": "covered"}], "none of its 1 items"),
        ("coverage-ledger.json", [{"coverage_id": "a"}] * 100_001, "the limit is 100,000"),
        ("coverage-ledger.json", None, "is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_shape_is_named_and_never_read_as_empty(tmp_path, name, document, message):
    (write_foreign(tmp_path, RUN) / name).unlink()
    if document is not None:
        (tmp_path / name).write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_earlier(tmp_path)
