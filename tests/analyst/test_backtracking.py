import pytest

from vulnhunt.analyst.backtracking import POSITIONS_MAX, growth

EXPONENTIAL = [r"(a+)+$", r"^(\w+\s?)*$", r"^(?:\.?[a-z]\w*)+$", r'"(?:\\.|[^"])*"$', r"^(?<n>ab|a|b)*c"]
QUADRATIC = [r" *, *", r"\s+$", r"^\s+|\s+$", r"^\d*\.?\d*$", r"[A-Z]{2,}[a-z]", r"[^]*x"]
LINEAR = [r"(a+)+", r"\s+", r"^\w+(\s\w+)*$", r'^"(?:\\.|[^"\\])*"', r"^[0-9]+#$", r"(a{1,3}){1,3}b", r"^(a++)+$"]
NOT_JUDGED = ["(a+", r"\p{L}+$", "(" * 2000 + "a+" + ")" * 2000, "(a+)+" + "b" * POSITIONS_MAX * 2]


@pytest.mark.parametrize(
    ("patterns", "expected"), [(EXPONENTIAL, "exponential"), (QUADRATIC, "quadratic"), (LINEAR, ""), (NOT_JUDGED, "")]
)
def test_growth(patterns, expected):
    assert {each: growth(each) for each in patterns} == dict.fromkeys(patterns, expected)
