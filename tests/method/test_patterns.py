import pytest

from vulnhunt.errors import InputError
from vulnhunt.method.target.patterns import Pattern


@pytest.mark.parametrize(
    ("pattern", "matched", "unmatched"),
    [
        ("legacy/", ["legacy/a.php", "src/legacy/b/c.php", "legacy/"], ["legacy.php", "my-legacy/a.php"]),
        ("/legacy", ["legacy/a.php"], ["src/legacy/a.php"]),
        ("./a.py", ["a.py"], ["src/a.py"]),
        ("*.php", ["a.php", "x/y/a.php"], ["a.phpx", "a.PHP"]),
        ("src/*.py", ["src/a.py"], ["src/deep/a.py", "lib/src/a.py"]),
        ("src/**/gen/*.py", ["src/gen/a.py", "src/a/b/gen/a.py"], ["gen/a.py", "src/gen/a.js"]),
        ("app/[id]/route.ts", ["app/[id]/route.ts"], ["app/i/route.ts"]),
        ("src\\old", ["src/old/a.py"], ["src/older/a.py"]),
        ("*a" * 200 + "b", [], ["a" * 255]),
    ],
)
def test_what_a_pattern_matches(pattern, matched, unmatched):
    assert [path for path in matched + unmatched if Pattern(pattern).matches(path)] == matched


@pytest.mark.parametrize("pattern", ["", " ", ".", "/", "../x", "!x", "a\nb", "x" * 501])
def test_a_pattern_that_names_nothing_inside_is_refused(pattern):
    with pytest.raises(InputError):
        Pattern(pattern)
