"""The one bounded reader, as each of its callers uses it."""

import os
from pathlib import Path

import pytest

from vulnhunt.errors import InputError
from vulnhunt.source.access import Reader, open_folder, read_bytes

LIMIT = 1024
ME = Reader(os.getuid(), (os.getgid(),))
STRANGER = Reader(54321, (54321,))
ways = pytest.mark.parametrize("way", [{}, {"pipe": False}, {"reader": ME}], ids=["plain", "no pipe", "for a client"])


def refusal(path, **way):
    with pytest.raises(InputError) as refused:
        read_bytes(path, "the file", LIMIT, **way)
    return str(refused.value)


@ways
def test_a_named_file_is_read_through_a_link_up_to_the_limit_and_never_cut(tmp_path, way):
    (tmp_path / "file").write_bytes(b"x" * LIMIT)
    (tmp_path / "link").symlink_to("file")
    assert read_bytes(tmp_path / "link", "the file", LIMIT, **way) == b"x" * LIMIT
    for size in LIMIT + 1, 1 << 40:
        os.truncate(tmp_path / "file", size)
        assert "1 KiB" in refusal(tmp_path / "link", **way)


def test_a_pipe_has_no_size_and_is_held_to_the_limit_too():
    def piped(size):
        reading, writing = os.pipe()
        with open(reading), open(writing, "wb") as stream:
            stream.write(b"x" * size)
            stream.close()
            return read_bytes(Path(f"/dev/fd/{reading}"), "the file", LIMIT)

    assert piped(LIMIT) == b"x" * LIMIT
    with pytest.raises(InputError, match="1 KiB"):
        piped(LIMIT + 1)


@pytest.mark.parametrize("way", [{"pipe": False}, {"reader": ME}])
def test_a_pipe_that_is_not_wanted_is_refused_without_waiting_for_it(tmp_path, way):
    os.mkfifo(tmp_path / "pipe")
    assert str(tmp_path / "pipe") in refusal(tmp_path / "pipe", **way)


def test_a_client_cannot_tell_a_missing_file_from_a_forbidden_one(tmp_path):
    tmp_path.chmod(0o700)
    missing = refusal(tmp_path / "file", reader=STRANGER)
    (tmp_path / "file").write_bytes(b"x" * (LIMIT + 1))
    assert refusal(tmp_path / "file", reader=STRANGER) == missing


def test_below_a_folder_no_link_is_followed_and_no_file_is_cut(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/file").write_bytes(b"12")
    (tmp_path / "folder").symlink_to("real")
    (tmp_path / "file").symlink_to("real/file")
    with open_folder(str(tmp_path.resolve()), None) as folder:
        assert [folder.read(path) for path in ("real/file", "folder/file", "file")] == [b"12", None, None]
        assert folder.read("real/file", 1) is None
