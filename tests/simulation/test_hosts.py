from collections import Counter
from unittest import mock

import pytest

from tests.simulation.hosts import Farm
from vulnhunt.store import fence

pytestmark = pytest.mark.slow

SEEDS = 20


def test_every_audit_keeps_the_rules_as_it_changes_hands():
    faults = Counter()
    for seed in range(SEEDS):
        (farm := Farm(seed)).run()
        faults += farm.faults()
    assert faults.keys() >= {"kills", "stalls", "partitions", "outages", "takeovers", "stale_commits"}


def test_a_missing_fence_is_caught_and_its_seed_named():
    with (
        mock.patch.object(fence, "check", lambda db, epochs: None),
        pytest.raises(AssertionError, match=r"python -m tests.simulation.hosts \d+") as caught,
    ):
        for seed in range(SEEDS):
            Farm(seed).run()
    assert "a former owner wrote" in str(caught.value.__cause__)
