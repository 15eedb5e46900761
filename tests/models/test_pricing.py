from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from bench.model_server import PROTOCOLS
from tests.models.gateways import PROMPT
from vulnhunt.formats.run import Usage
from vulnhunt.models.interface import Model, Price, Result, UserTurn
from vulnhunt.models.pricing import cost_microusd, estimate_tokens, worst_case_microusd
from vulnhunt.models.protocols import request_body

RATES = st.floats(0, 1000)
PRICES = st.builds(Price, input=RATES, output=RATES, cached_input=st.none() | RATES, cache_write=st.none() | RATES)


def test_each_kind_of_token_has_its_rate():
    usage = Usage(input_tokens=1110, cached_tokens=1000, cache_write_tokens=100, output_tokens=1)
    assert cost_microusd(Price(input=2, output=7, cached_input=0.1, cache_write=3), usage) == 20 + 100 + 300 + 7
    assert cost_microusd(Price(input=2, output=7), usage) == 20 + 2000 + 250 + 7


def test_cost_is_exact_and_rounded_up():
    assert cost_microusd(Price(input=0.07, output=0), Usage(input_tokens=100)) == 7
    assert cost_microusd(Price(input=0.07, output=0), Usage(input_tokens=1)) == 1


@settings(max_examples=40)
@given(
    st.sampled_from(PROTOCOLS),
    PRICES,
    st.text('a\0"é語🙂'),
    st.integers(1, 2000),
    st.sampled_from([(0, 0), (1, 0), (0, 1)]),
)
def test_no_bill_passes_the_worst_case(protocol, price, text, repeats, shares):
    model = Model(protocol=protocol, model="m", price=price)
    prompt = replace(PROMPT, turns=(UserTurn(results=(Result("c", text * repeats),), text=text),))
    tokens = max(len(request_body(model, prompt)), len((text * repeats).encode()), estimate_tokens(prompt)) + 1000
    cached, written = (tokens * share for share in shares)
    usage = Usage(input_tokens=tokens, cached_tokens=cached, cache_write_tokens=written, output_tokens=16_000)
    assert cost_microusd(price, usage) <= worst_case_microusd(model, prompt)


def test_the_estimate_counts_bytes():
    longer = replace(PROMPT, turns=(*PROMPT.turns, UserTurn(results=(Result("", "語" * 100),), text="abc" * 50)))
    assert estimate_tokens(longer) - estimate_tokens(PROMPT) == 150
