"""A mistyped key, class or scope path is an error that names it and the nearest match, and starts nothing."""

import os
from pathlib import Path

import pytest

from tests.support.repositories import Repository, vulnhunt


@pytest.mark.parametrize(
    ("config", "flags", "wrong", "nearest"),
    [
        ("budgte = 12", (), "budgte", "budget"),
        ("[sandbox.limits]\nmemory_byte = 1", (), "memory_byte", "memory_bytes"),
        ("", ("--domain", "CLIENT-SDIE"), "CLIENT-SDIE", "CLIENT-SIDE"),
        ("", ("--scope", "tols/clock.py"), "tols/clock.py", "tools/clock.py"),
    ],
)
def test_a_mistyped_name_is_refused_with_the_nearest_match(tmp_path, home, config, flags, wrong, nearest):
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(config)
    done = vulnhunt("audit", Repository(tmp_path).root, "--no-sandbox", *flags)
    assert done.code == 2 and wrong in done.err and f"Did you mean {nearest!r}" in done.err
    assert not [*home.glob("runs/*/*"), *home.glob("snapshots/*")]
