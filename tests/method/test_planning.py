import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.formats.ledger import ledger_errors
from vulnhunt.method.contract import submissions
from vulnhunt.method.contract.submissions import DomainChoice, Invariant, Recon
from vulnhunt.method.grouping import grouped
from vulnhunt.method.planning.packing import pack
from vulnhunt.method.planning.planner import UNITS_MAX, Planner
from vulnhunt.method.state.endings import ending_of
from vulnhunt.method.state.rows import Progress, Spec
from vulnhunt.method.target import classes
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.lookup import Unresolved
from vulnhunt.method.target.survey import Range

LIBRARY = load_library()
VIEWS = "import db\ndef view_one():\n    pass\ndef view_two():\n    pass\ndef helper():\n    pass\n"
FILES = {"web/app.py": VIEWS, "core/db.py": "def query():\n    pass\n", "tests/test_app.py": "def test():\n    pass\n"}


def planner(files=FILES, changed=None, **spec):
    source = MemorySource(files, purposes={"tests/test_app.py": "test"})
    return Planner(Spec(target="t", repo="r", **spec), source.target, LIBRARY, changed)


def ledger(*args, recons=(), **kwargs):
    works = planner(*args, **kwargs).first_ledger(recons)
    assert not ledger_errors(msgspec.json.decode(msgspec.json.encode([work.unit for work in works])))
    return works


def source_of(works, status="planned", attack_class=classes.INJECTION):
    chosen = (
        work for work in works if (work.unit.status, work.unit.canonical_refs.attack_class) == (status, attack_class)
    )
    return Lines(each for work in chosen for each in work.ranges).ranges()


def test_every_line_of_code_has_a_unit_of_each_ordinary_class():
    works = ledger()
    for attack_class in LIBRARY.domains[0].classes:
        assert source_of(works, attack_class=attack_class.id) == (Range("core/db.py", 1, 2), Range("web/app.py", 1, 7))
    assert {"/view_one (web/app.py: view_one)", "folder core/ (python)"} <= {work.unit.surface for work in works}


def test_ids_do_not_depend_on_line_numbers_or_on_what_agents_say():
    moved = FILES | {"web/app.py": "\n\n" + VIEWS}
    said = Recon(
        summary="s",
        valuable=("core/db.py",),
        invariants=(Invariant(statement="x", file="web/app.py", symbol="view_one"),),
    )
    assert [work.unit.coverage_id for work in ledger(moved, recons=[said])] == [
        work.unit.coverage_id for work in ledger()
    ]


def test_tests_are_disclosed_as_not_audited_unless_the_scope_names_them():
    (left,) = (work.unit for work in ledger() if "tests/test_app.py" in work.unit.starting_paths)
    assert left.status == "not_applicable"
    assert source_of(ledger(scope=("tests",))) == (Range("tests/test_app.py", 1, 2),)


def test_a_scope_records_the_rest_as_out_of_scope():
    works = ledger(scope=("core",))
    assert source_of(works) == (Range("core/db.py", 1, 2),)
    assert source_of(works, "out_of_scope") == (Range("web/app.py", 1, 7),)


def test_a_diff_takes_a_touched_entry_point_whole_and_no_other():
    works = ledger(changed=[Range("web/app.py", 3, 3)], diff="main")
    assert source_of(works) == (Range("web/app.py", 2, 3),)


def test_a_domain_run_plans_that_domain_and_nothing_else():
    works = ledger(domain="CLIENT-SIDE.md")
    planned = {work.unit.canonical_refs.attack_class for work in works if work.unit.status == "planned"}
    assert planned == {each.id for each in LIBRARY.companions["CLIENT-SIDE.md"].classes}
    assert source_of(works, "out_of_scope")


def test_profiles_change_subsystems_and_lifecycles():
    assert {work.unit.subsystem for work in ledger(profile="quick")} == {"profile/quick/all-in-scope-subsystems"}
    planned = [work.unit for work in ledger(profile="deep") if work.unit.status == "planned"]
    assert {unit.subsystem for unit in planned} == {"web", "core"}
    assert len({unit.lifecycle for unit in planned}) == 3


def test_a_domain_that_reconnaissance_selects_gets_units_with_its_blocks():
    said = Recon(
        summary="s", domains=(DomainChoice(domain="web-protocol-and-auth", files=("web/app.py",), reason="r"),)
    )
    units = [work.unit for work in ledger(recons=[said]) if work.unit.selected_companion_blocks]
    assert len(units) == len(LIBRARY.companions["WEB-PROTOCOL-AND-AUTH.md"].classes)
    assert "WEB-PROTOCOL-AND-AUTH.md#Core discipline" in units[0].selected_companion_blocks


def test_a_domain_that_two_agents_select_has_the_files_of_both():
    files = dict.fromkeys(("a.py", "b.py"), VIEWS)
    said = [Recon(summary="s", domains=(DomainChoice(domain="client-side", files=(n,), reason=n),)) for n in files]
    works = [work for work in ledger(files, recons=said) if work.unit.selected_companion_blocks]
    assert {(work.unit.starting_paths, work.notes) for work in works} == {(("a.py", "b.py"), ("a.py", "b.py"))}


@pytest.mark.parametrize(
    ("wrong", "nearest"),
    [
        ({"file": "web/ap.py"}, "web/app.py"),
        ({"symbol": "helpr"}, "helper"),
        ({"attack_class": "Injektion"}, "Injection"),
    ],
)
def test_a_reference_to_nothing_is_refused_with_the_nearest_match(wrong, nearest):
    surface = submissions.Surface(**{"file": "web/app.py", "attack_class": "Injection", "reason": "r"} | wrong)
    with pytest.raises(Unresolved, match=f"Did you mean '{nearest}'"):
        list(planner().proposed([surface]))


@pytest.mark.parametrize("profile", ["standard", "deep"])
def test_a_large_target_is_grouped_until_the_plan_fits_and_loses_no_line(profile):
    files = {f"s{index % 7}/f{index % 400}/m{index}.py": VIEWS for index in range(1200)}
    works = ledger(files, profile=profile)
    assert len(works) <= UNITS_MAX
    assert sum(each.lines for each in source_of(works)) == 1200 * 7


def test_many_small_folders_are_merged_however_little_source_they_hold():
    works = ledger({f"top{index}/a/b/c/m.py": "x\n" for index in range(300)})
    assert len(works) <= UNITS_MAX and len(source_of(works)) == 300


def test_a_domain_counts_towards_the_limit():
    files = {f"f{index}/settings.toml": "x\n" for index in range(250)}
    target = MemorySource(files, purposes=dict.fromkeys(files, "config")).target
    works = Planner(Spec(target="t", repo="r", domain="CLIENT-SIDE.md"), target, LIBRARY).first_ledger()
    assert len(works) <= UNITS_MAX


@pytest.mark.parametrize("scope", [(), ("in",)])
def test_what_no_grouping_can_fit_is_deferred_and_the_run_incomplete(monkeypatch, scope):
    monkeypatch.setattr("vulnhunt.method.planning.surfaces._CHUNK_FILES_MAX", 1)
    files = {f"{folder}/m{index}.py": VIEWS for folder in ("in", "out") for index in range(60)}
    works = planner(files, profile="deep", scope=scope).first_ledger()
    assert len(works) <= UNITS_MAX
    assert sum(each.lines for each in Lines(each for work in works for each in work.ranges).ranges()) == 120 * 7
    assert ending_of(Spec(target="t", repo="r"), Progress(), works, ()).reason == "nothing_examined"
    assert any(work.excuse == "nothing_examined" for work in works)


def test_a_long_file_is_cut_into_units_that_a_hunter_can_read():
    long = "".join(f"def f{index}():\n" + "    x = 'some text to give it weight'\n" * 50 for index in range(100))
    works = ledger({"big.py": long})
    assert max(work.ranges[0].lines for work in works) < 720
    assert all(work.ranges[0].first % 51 == 1 for work in works)
    assert source_of(works) == (Range("big.py", 1, 5100),)


@settings(max_examples=25)
@given(st.integers(1, 30), st.integers(1, 400))
def test_packing_assigns_each_unit_once_and_the_most_exposed_first(units_max, bytes_max):
    plan = planner()
    works = [work for work in plan.first_ledger() if work.unit.status == "planned"]
    packs = pack(works, plan.target.files, units_max, bytes_max)
    assert sorted(work.unit.coverage_id for each in packs for work in each) == [work.unit.coverage_id for work in works]
    assert max(map(len, packs)) <= units_max
    for surface, alike in grouped((work.unit.surface, work) for work in works).items():
        hunters = sum(any(work.unit.surface == surface for work in each) for each in packs)
        assert hunters == 1 or len(alike) > units_max
    assert (packs[0][0].unit.surface, packs[0][0].unit.attack_class) == (
        "/view_one (web/app.py: view_one)",
        "Injection",
    )
