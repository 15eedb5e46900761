import pytest

from tests.source.targets import source_of
from vulnhunt.method.target.survey import EntryPoint, Range, Survey, Symbol
from vulnhunt.source.reach import reaching

pytestmark = pytest.mark.anyio


async def test_a_change_reaches_its_symbol_and_the_entry_points_above_it(tmp_path):
    files = {
        "db.py": "LIMIT = 5\ndef query(sql):\n    return query(sql)\ndef unused(): pass\ndef login_required(f): pass\n",
        "logic.py": "class Notes:\n    def __init__(self):\n        query('x')\n",
        "urls.py": "from django.urls import path\nimport views\nurlpatterns = [\n"
        "path('a', views.a),\npath('b', login_required(views.b)),\n]\n",
        "views.py": "def a(request): Notes()\ndef b(request): pass\n",
    }
    survey = (await source_of(tmp_path, files)).survey
    a, b = Range("views.py", 1, 1), Range("views.py", 2, 2)
    assert reaching(survey, [Range("db.py", 3, 3)]) == (Range("db.py", 2, 3), a)
    assert reaching(survey, [Range("logic.py", 3, 3)]) == (Range("logic.py", 2, 3), a)
    for alone in (Range("db.py", 1, 1), Range("db.py", 4, 4), Range("page.html", 3, 9)):
        assert reaching(survey, [alone]) == (alone,)
    for change in (Range("db.py", 5, 5), Range("urls.py", 5, 5)):
        assert reaching(survey, [change]) == (change, b)


def test_a_common_name_reaches_only_its_likely_callers():
    views = [
        Symbol(name="view", kind="function", range=Range(f"app{n}/v.py", 1, 2), calls=("get", "Store")[: 1 + (n == 7)])
        for n in range(500)
    ]
    method = Symbol(name="Store.get", kind="function", range=Range("app3/store.py", 2, 3))
    entries = tuple(EntryPoint(kind="http", framework="flask", symbol="view", range=view.range) for view in views)
    found = reaching(Survey(symbols=(*views, method), entry_points=entries), [Range("app3/store.py", 3, 3)])
    assert found == (method.range, views[3].range, views[7].range)
