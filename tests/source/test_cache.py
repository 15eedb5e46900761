import anyio
import pytest

from vulnhunt.source import version
from vulnhunt.source.cache import Cache

pytestmark = pytest.mark.anyio


async def kept(folder, otherwise):
    async def compute():
        return otherwise

    return await Cache("word", str).get(folder, compute)


async def test_what_other_code_wrote_is_not_taken_for_current(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(version, "AT_START", "earlier")
        earlier.setattr(version, "in_force", lambda: "earlier")
        assert [await kept(tmp_path, word) for word in ("old", "again")] == ["old", "old"]
    assert [await kept(tmp_path, word) for word in ("new", "again")] == ["new", "new"]


async def test_nothing_is_kept_once_the_code_has_changed_under_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(version, "AT_START", "no longer on disk")
    assert await kept(tmp_path, "mixed") == "mixed"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("damage", [b"", b"\xa5fi", b"\xa2\xff\xff", b"\x07"])
async def test_a_damaged_cache_is_computed_again(tmp_path, damage):
    await kept(tmp_path, "first")
    [file] = tmp_path.iterdir()
    file.write_bytes(damage)
    assert [await kept(tmp_path, word) for word in ("second", "third")] == ["second", "second"]


async def test_a_cache_whose_damage_still_decodes_is_computed_again(tmp_path):
    await kept(tmp_path, "first")
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(b"irs", bytes(3)))
    assert await kept(tmp_path, "second") == "second"


async def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    assert await kept(tmp_path / "gone", "first") == "first"


async def test_when_the_caller_that_computes_is_cancelled_the_next_computes(tmp_path):
    async with anyio.create_task_group() as tasks:
        started, scope = anyio.Event(), anyio.CancelScope()

        async def never():
            started.set()
            await anyio.sleep_forever()

        async def ask():
            with scope:
                await Cache("word", str).get(tmp_path, never)

        tasks.start_soon(ask)
        await started.wait()
        scope.cancel()
        assert await kept(tmp_path, "second") == "second"
