import os
from pathlib import Path

import pytest

from vulnhunt.errors import InputError
from vulnhunt.service import config


def load(content):
    Path(os.environ["VULNHUNT_CONFIG"]).write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_editors_save_it(encoding):
    text = '# caf\u00e9\r\n[access]\r\nusers = ["root", 7]\r\nsocket_group = "root"\r\nroots = ["src"]\r\n'
    access = load(text.encode(encoding)).access
    assert access == config.Access(users=("root", 7), socket_group="root", roots=(config.path().parent / "src",))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[fleet]\ndaily_cots = 5", "'fleet.daily_cots'. Did you mean 'daily_cost'"),
        ("[acess]", "Did you mean 'access'"),
        ('[fleet]\ndaily_cost = "$5"', "fleet.daily_cost must be a number"),
        ("[fleet]\ndaily_cost = nan", "finite"),
        ("[fleet]\ndaily_cost = 0", "daily_cost"),
        ('[access]\nroots = "/srv"', "access.roots must be a list"),
        ("[access]\nroots = [5]", "access.roots"),
        ("[retention]\nsnapshot_days = -1", "snapshot_days"),
        ("\nbudget =\u00a05", "line 2.*no-break space"),
        ("model = \u201cbuiltin\u201d", "quotation mark"),
        ("format_version = 2\nnew_key = 1", "newer vulnhunt"),
    ],
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(InputError, match=words):
        load(text)
