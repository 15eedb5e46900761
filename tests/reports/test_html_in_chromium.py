import pytest

from tests.support import runs
from vulnhunt.reports.html import render_html

OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
FOCUSED_CELL = "[document.activeElement.parentNode.sectionRowIndex, document.activeElement.cellIndex]"
ROWS = "[...document.querySelectorAll('.map tbody tr')].filter(row => row.checkVisibility()).length"
# WCAG's contrast ratio, for each element that has text of its own, against the nearest background behind it.
LEAST_CONTRAST = """(() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3)
    .map(part => part / 255).map(part => part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, place) => sum + part * [0.2126, 0.7152, 0.0722][place], 0.05);
  const behind = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === 'rgba(0, 0, 0, 0)' ? behind(node.parentElement) : colour;
  };
  return Math.min(...[...document.body.querySelectorAll('*')]
    .filter(node => node.checkVisibility() && [...node.childNodes].some(child => child.data?.trim()))
    .map(node => light(getComputedStyle(node).color) / light(behind(node)))
    .map(ratio => Math.max(ratio, 1 / ratio)));
})()"""


@pytest.fixture
def show(tab, tmp_path):
    def show(run, edit=str, **options):
        page = tmp_path / "report.html"
        page.write_text(edit(render_html(run)), encoding="utf-8")
        tab.open(page, **options)
        return page

    return show


def choose(tab, control, value):
    tab.js(f"{{ const it = document.getElementById('{control}'); it.value = '{value}';"
           "it.dispatchEvent(new Event('input', {bubbles: true})) }")  # fmt: skip


@pytest.mark.slow
def test_hostile_text_stays_text_and_nothing_is_loaded(tab, show):
    page = show(runs.make_hostile_run())
    tab.js(f"{OPEN_ALL}; document.querySelector('.map td').click()")
    assert "<script>window.pwned=1</script>" in tab.js("document.getElementById('unit').innerText")
    text = tab.js("document.body.innerText")
    assert runs.HOSTILE_FOLDER in text
    assert "\\u202e" in text
    assert tab.js("[typeof pwned, document.images.length, document.scripts.length]") == ["undefined", 0, 1]
    assert (tab.requests, tab.complaints) == ([page.as_uri()], [])


def test_the_policy_stops_markup_that_escaping_would_have_missed(tab, show, tmp_path):
    (tmp_path / "other.js").write_text("window.pwned = 1")
    markup = "<script>window.pwned=1</script><script src=other.js></script><p id=x style='display:none'>x</p>"
    show(runs.make_run(), lambda html: html.replace("<main>", f"<main>{markup}"))
    assert tab.js("[typeof pwned, document.getElementById('x').checkVisibility()]") == ["undefined", True]
    assert tab.complaints


def test_the_keyboard_reaches_the_map_moves_in_it_and_opens_a_finding(tab, show):
    show(runs.make_run())
    tab.js("document.getElementById('show').focus()")
    tab.press("Tab")
    assert tab.js(FOCUSED_CELL) == [0, 1]
    for key in ("ArrowLeft", "ArrowDown", "End"):
        tab.press(key)
    assert tab.js(FOCUSED_CELL) == [1, 6]
    tab.press("Home")
    assert "Injection in GET /users" in tab.js("document.getElementById('unit').innerText")
    assert tab.js("document.querySelectorAll('.map [tabindex]').length") == 1
    assert not tab.js("document.getElementById('F1').open")
    tab.press("Enter")
    assert tab.js("[location.hash, document.getElementById('F1').open]") == ["#F1", True]
    assert tab.complaints == []


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(247, 247, 245)"), ("dark", "rgb(20, 23, 26)")])
def test_text_is_legible_and_gaps_are_marked_by_words_and_a_pattern(tab, show, scheme, background):
    show(runs.make_unfinished_run(confirmed=5), scheme=scheme)
    tab.js(OPEN_ALL)
    assert tab.js("getComputedStyle(document.body).backgroundColor") == background
    assert tab.js(LEAST_CONTRAST) >= 4.5
    marks = tab.js(
        "[...document.querySelectorAll('.map .mark')].map(it => [it.innerText, getComputedStyle(it).backgroundImage])"
    )
    assert {words for words, image in marks if image != "none"} == {"Not looked at", "Out of scope"}
    assert "Not looked at" not in {words for words, image in marks if image == "none"}


def test_a_link_opens_a_lead_inside_its_group(tab, show):
    show(runs.make_run(leads=21))
    assert not tab.js("document.getElementById('L2').checkVisibility()")
    tab.js("document.querySelector('[data-labels=L2]').click(); document.querySelector('#unit a').click()")
    assert tab.js("document.querySelector('#L2 .body').checkVisibility()")


def test_nothing_overflows_a_phone(tab, show):
    show(runs.make_hostile_run(), width=360)
    tab.js(OPEN_ALL)
    assert tab.js("document.documentElement.scrollWidth - document.documentElement.clientWidth") == 0


def test_all_of_2000_units_are_on_the_map_and_can_be_filtered(tab, show):
    run = runs.make_run(units=2000)
    show(run)
    assert tab.js("document.querySelectorAll('.map .mark').length") == 2000
    choose(tab, "show", "missed")
    assert tab.js(ROWS) == len({unit.surface for unit in run.ledger if unit.status == "deferred"})
    choose(tab, "show", "")
    choose(tab, "find", "V12/USERS")
    assert tab.js(ROWS) == 1
    assert tab.js("document.querySelector('.map td[tabindex]').checkVisibility()")


def test_the_page_is_whole_without_scripts(tab, show):
    show(runs.make_run(), scripts=False)
    assert tab.js(ROWS) == 6
    assert not tab.js("document.querySelector('.controls').checkVisibility()")


def test_the_page_of_a_refused_run_has_no_error(tab, show):
    show(runs.make_refused_run())
    assert "No audit pass ran." in tab.js("document.body.innerText")
    assert tab.complaints == []
