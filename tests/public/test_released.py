"""Nothing that a release offered goes away. Lines are added to released.json, and never changed or removed."""

from pathlib import Path

import orjson

from tests.public.surface import surface

RELEASED = orjson.loads(Path(__file__).with_name("released.json").read_bytes())


def test_all_that_was_released_is_still_there(tmp_path):
    now = surface(tmp_path)
    assert now.keys() == RELEASED.keys() and all(RELEASED.values())
    assert [line for kind, lines in RELEASED.items() for line in lines if line not in now[kind]] == []
