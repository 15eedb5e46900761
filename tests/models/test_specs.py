import pytest
from msgspec.structs import replace

from tests.models.gateways import PRICE
from vulnhunt.errors import InputError
from vulnhunt.models.interface import Model
from vulnhunt.models.specs import describe, resolve

HERE, THERE = "http://127.0.0.1:1/v1", "http://127.0.0.1:2/v1"
NAMED = {
    "careful": Model(protocol="anthropic", model="claude-x", key_env="TEAM_KEY", price=PRICE),
    "local": Model(protocol="compatible", model="qwen:7b", url=HERE, key_file="/key", concurrency=2),
}


def test_builtin_is_no_model():
    assert resolve("builtin", NAMED, HERE) is None


@pytest.mark.parametrize("name", NAMED)
def test_a_configured_model_is_found_by_name_or_by_id(name):
    assert resolve(name, NAMED, None) == resolve(describe(NAMED[name]), NAMED, None) == NAMED[name]


def test_another_model_gets_the_defaults():
    assert resolve("openai:claude-x", NAMED, None) == Model(protocol="openai", model="claude-x")


@pytest.mark.parametrize("name", NAMED)
def test_a_configured_key_stays_with_its_address(name):
    moved = replace(NAMED[name], url=THERE, key_env=None, key_file=None)
    assert resolve(name, NAMED, THERE) == resolve(describe(moved), NAMED, THERE) == moved


def test_of_two_entries_the_one_at_the_address_is_taken():
    named = NAMED | {"second": replace(NAMED["local"], url=THERE, key_file="/other")}
    assert resolve("compatible:qwen:7b", named, THERE + "/") == named["second"]


@pytest.mark.parametrize(
    ("spec", "url", "said"),
    [
        ("carefull", None, "Did you mean 'careful'?"),
        ("built-in", None, "Did you mean 'builtin'?"),
        ("antropic:claude-x", None, "Did you mean 'anthropic:claude-x'?"),
        ("OpenAI:gpt", None, "Did you mean 'openai:gpt'?"),
        ("", None, "careful, local"),
        ("openai:", None, "openai:MODEL"),
        ("openai", None, "openai:MODEL"),
        ("openai:a\x1bb", None, "printable"),
        ("compatible:m", None, "--model-url"),
        ("compatible:m", "localhost:8080/v1", "http://"),
        ("compatible:m", "http://localhost:99999/v1", "http://"),
        ("compatible:m", "http://[::1/v1", "http://"),
        ("local", "https://me:hunter2@localhost/v1", "password"),
        ("local", "https://localhost/v1?key=hunter2", "query"),
    ],
)
def test_a_mistake_is_named(spec, url, said):
    with pytest.raises(InputError) as raised:
        resolve(spec, NAMED, url)
    assert said in str(raised.value) and "hunter2" not in str(raised.value)
