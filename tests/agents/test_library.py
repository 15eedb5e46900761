import hashlib
import os
import re
from pathlib import Path

import pytest

from vulnhunt.agents.library import load_library
from vulnhunt.errors import InputError
from vulnhunt.method.target import classes

MANUAL = (Path(__file__).parents[2] / "docs" / "attack-classes.md").read_text()
EXAMPLE = re.search(r"```markdown\n(.*?)```", MANUAL, re.S)[1]


def loaded(folder, content, name="PAYMENTS.md"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_library([folder / name]).domains[-1]


def test_the_identifiers_are_those_that_other_tools_ledgers_use():
    library = load_library()
    assert [len(library.domains[0].classes), len(library.companions), len(library.classes)] == [9, 10, 162]
    assert {each.id for each in library.domains[0].classes} == {*classes.OF_ENTRY_POINTS, *classes.OF_CODE}
    digest = hashlib.sha256("\n".join(sorted(library.classes)).encode()).hexdigest()
    assert digest == "6c37cf92935cf2210522c7a369533d4e79a0e557cef27c176c75817c90fc2f34"


def test_every_packaged_class_and_domain_is_whole():
    library = load_library()
    for each in library.classes.values():
        assert re.fullmatch(r"Invariant: .+\nBreaks: .+\nRefuted by: .+", each.text), each.id
        assert each.cwes and library.find_class(each.name) == each
    for file, domain in library.companions.items():
        assert tuple(name for name, text in domain.blocks if text) == classes.COMPANION_BLOCKS
        assert re.search(rf"\| `{file.removesuffix('.md')}` \| {len(domain.classes)} \|", MANUAL)


def test_the_manuals_example_becomes_a_domain(tmp_path):
    domain = loaded(tmp_path, EXAMPLE)
    assert domain.applies.startswith("The target moves money")
    assert [(each.id, each.cwes) for each in domain.classes] == [("PAYMENTS.md#Refund beyond capture", (840, 362))]
    assert [bool(text) for _, text in domain.blocks] == [False, False, True]


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.replace("\n", " \r").encode(),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("CWE: 840, 362", "- **CWEs:** CWE-840; cwe-362.").replace("## Val", "##\tval").encode(),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, saved):
    assert loaded(tmp_path, saved) == loaded(tmp_path, EXAMPLE)


def test_a_comment_in_a_code_fence_is_no_heading(tmp_path):
    [only] = loaded(tmp_path, "Always.\n## Shell\n```sh\n## not a class\n```\nCWE: 78\n").classes
    assert "## not a class" in only.text


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("", "has no class"),
        ("## Mine\nText.\nCWE: 1", "when this domain applies"),
        ("Always.\n## Mine\nText.", "line 2: class 'Mine' needs a line like"),
        ("Always.\n## Mine\nCWE: 1", "line 2: class 'Mine' has no text"),
        ("Always.\n## Mine\nText.\nCWE: sql", "line 4: 'sql' is not a list"),
        ("Always.\n## Mine\nText.\nCWE: 1\n### Other\nText.\nCWE: 2", "line 7: .* heading missing"),
        ("Always.\n## Core disipline\nText.", "Did you mean the block 'Core discipline'"),
        ("Always.\n## Mine\nA.\nCWE: 1\n## mine\nB.\nCWE: 2", "line 5: 'mine' is already a heading on line 2"),
        ("Always.\n## injection\nText.\nCWE: 1", "ATTACK-CLASSES.md already has a class"),
        ("Always.\n## C# things\nText.\nCWE: 1", "without '#'"),
        ("Always.\n## Mine\nCWE: 1\n```\n## Lost", "line 4: this code fence is never closed"),
        ("Always.\n## Mine\nCWE: 1\n" + "x" * 9000, "longer than 8000"),
        ("x" * 300_000, "larger than 256 KiB"),
        (b"PK\x03\x04\0\0", "not text"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_faulty_file_is_named_with_its_fault(tmp_path, content, error):
    with pytest.raises(InputError, match=f"PAYMENTS.md.*{error}"):
        loaded(tmp_path, content)


def test_a_path_that_is_no_class_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "PIPE.md")
    for name, error in (("GONE.md", "No such file"), ("PIPE.md", "not a regular file"), ("a.txt", "end in .md")):
        with pytest.raises(InputError, match=error):
            load_library([tmp_path / name])
    with pytest.raises(InputError, match="already a domain"):
        loaded(tmp_path, EXAMPLE, "client-side.md")
