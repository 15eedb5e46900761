from bench.cves import Case, Result, cases, is_gone, matching

CASE = Case("CVE-0", "python", ["path"], "a/b", "", "", [["app.py", 20, 30]])


def test_a_cve_is_found_only_near_its_label_and_as_its_kind():
    near, traced = Result([22], [["app.py", 35]]), Result([22], [["io.py", 3]], [["app.py", 20]])
    wrong = [Result([22], [["app.py", 36]]), Result([22], [["other.py", 25]]), Result([78], [["app.py", 25]])]
    assert matching(CASE, [near, traced, *wrong]) == {("app.py", 35), ("app.py", 20)}
    assert matching(CASE, [traced], steps=False) == set()


def test_a_result_that_only_moved_is_not_gone():
    found, other = Result([22], [["app.py", 25]]), Result([22], [["app.py", 90]])
    assert is_gone(CASE, [found, other], [other])
    assert not is_gone(CASE, [found, other], [Result([22], [["app.py", 50]]), other])


def test_the_cases_leave_the_other_cves_unseen():
    assert all(each.id[-1] in ("023" if each.language == "python" else "02468") for each in cases())
