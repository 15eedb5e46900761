import json

import pytest

from vulnhunt.method.contract.submissions import Cite
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Secret


def masker(line, value):
    start = line.rindex(value)
    secret = Secret(path="a.py", line=1, start=start, end=start + len(value), kind="password")
    return Masker().with_secrets([secret], {"a.py": [line]})


def test_a_distinctive_secret_is_masked_wherever_it_stands():
    masking = masker('KEY = "s3cr\\et-Value9"', "s3cr\\et-Value9")
    assert masking.text("it printed s3cr\\et-Value9!") == "it printed [masked]!"
    assert masking.text(json.dumps({"key": "s3cr\\et-Value9"})) == '{"key": "[masked]"}'
    assert masking.holds_distinctive("echo s3cr\\et-Value9")


def test_a_password_that_is_a_common_word_is_masked_in_its_place_only():
    masking = masker('PASSWORD = "admin"', "admin")
    assert masking.text('12| PASSWORD = "admin"') == '12| PASSWORD = "[masked]"'
    assert masking.text("GET /admin") == "GET /admin"
    assert not masking.holds_distinctive('PASSWORD = "admin"')


@pytest.mark.parametrize("password", ["hunter2", "swordfish", "pa$$", "4711", "Tr0ub!"])
@pytest.mark.parametrize("said", ["It is {}.", "Sign in as root/{}", "`{}` opens it", '{{"said": "so\\n{}"}}'])
def test_a_short_password_is_masked_as_a_word_wherever_it_stands(password, said):
    masking = masker(f'PASSWORD = "{password}"', password)
    assert masking.text(said.format(password)) == masking.text(said.format("[masked]")) == said.format("[masked]")
    assert masking.text(f"x{password}x") == f"x{password}x"


@pytest.mark.parametrize(
    "said",
    [
        "The password is {}.",
        "with the password '{}'",
        "default password {}",
        "uses {} as its password",
        "log in with {}",
    ],
)
def test_a_common_word_is_masked_where_it_is_called_a_password(said):
    assert masker('PASSWORD = "admin"', "admin").text(said.format("admin")) == said.format("[masked]")


def test_a_word_of_the_targets_paths_is_common():
    masking = Masker.among(["shoppe/views.py"]).with_claimed(['PASSWORD = "shoppe"'])
    assert masking.text("import shoppe, whose password is shoppe") == "import shoppe, whose password is [masked]"


def test_the_password_within_a_claimed_address_is_masked_by_itself():
    masking = Masker().with_claimed(['DB = "pg://app:swordfish@db"', 'DSN = "Host=db;Password=hunter2;Pool=1"'])
    assert masking.text("swordfish, hunter2") == "[masked], [masked]"


def test_a_reproduction_may_not_hold_a_short_password_as_a_value():
    masking = masker('PASSWORD = "swordfish"', "swordfish")
    assert masking.holds_distinctive("login('swordfish')") and not masking.holds_distinctive("swordfish_test()")


def test_prose_is_masked_and_paths_are_not():
    cite = masker("x = 'hunter2hunter2'", "hunter2hunter2").struct(Cite("hunter2hunter2.py", 1, "hunter2hunter2", "d"))
    assert (cite.file, cite.quote) == ("hunter2hunter2.py", "[masked]")


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ("app.config['TOKEN'] = 'zz'", "app.config['TOKEN'] = '[masked]'"),
        ('{"user": "bob", "pin": "1234"}', '{"user": "[masked]", "pin": "[masked]"}'),
        ("door_code: 48151623", "door_code: [masked]"),
    ],
)
def test_a_secret_that_only_an_agent_noticed_is_masked_too(line, masked):
    assert Masker().with_claimed([line]).text(line) == masked
