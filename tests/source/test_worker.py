import os
from functools import partial
from pathlib import Path

import anyio
import pytest

from tests.source.failing import behave, killed_once
from vulnhunt.source.worker import WORKERS_MAX, WorkerFailed, in_order, isolated, map_isolated

pytestmark = pytest.mark.anyio


@pytest.mark.slow
async def test_a_bad_item_costs_only_itself():
    items = ["a", "hang", "b", "crash", "memory", "nest", "raise", *map(str, range(40))]
    results = await map_isolated(behave, items, timeout_s=1)
    failures = {item: str(result) for item, result in zip(items, results, strict=True) if result != item}
    assert failures == {
        "hang": "took longer than 1 s",
        "crash": "crashed its worker process or ran out of memory",
        "memory": "ran out of memory",
        "nest": "is nested too deeply",
        "raise": "raised KeyError",
    }


async def test_a_call_whose_worker_is_killed_is_tried_again(tmp_path):
    items = [tmp_path, tmp_path / "a", tmp_path]
    assert await map_isolated(killed_once, items, timeout_s=30) == items
    assert await isolated(killed_once, tmp_path / "b", timeout_s=30) == tmp_path / "b"


async def test_one_call_returns_raises_or_fails():
    assert await isolated(bytes.upper, b"a" * 3_000_000, timeout_s=30) == b"A" * 3_000_000
    with pytest.raises(KeyError):
        await isolated(behave, "raise", timeout_s=30)
    with pytest.raises(WorkerFailed):
        await isolated(behave, "crash", timeout_s=30)


async def test_cancelling_kills_the_worker():
    pid = await isolated(os.getpid, timeout_s=30)
    with anyio.move_on_after(0.1):
        await isolated(behave, "hang", timeout_s=30)
    with anyio.fail_after(10):
        while (status := Path(f"/proc/{pid}/stat")).exists() and status.read_text().split()[2] != "Z":
            await anyio.sleep(0.01)
    assert await isolated(os.getpid, timeout_s=30) != pid


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_many_callers_share_few_workers_that_hold_no_keys(monkeypatch):
    monkeypatch.setenv("SOME_KEY", "value")
    pids = set()

    async def ask():
        pids.add(await isolated(os.getpid, timeout_s=30))
        assert await isolated(os.getenv, "SOME_KEY", timeout_s=30) is None

    async with anyio.create_task_group() as group:
        for _ in range(40):
            group.start_soon(ask)
    assert 0 < len(pids) <= WORKERS_MAX


async def test_small_jobs_begin_a_few_at_a_time_and_a_large_one_at_once():
    begun, go = [], anyio.Event()

    async def job(name):
        begun.append(name)
        await go.wait()

    async with anyio.create_task_group() as tasks:
        for name, size in [*((number, 1000) for number in range(100)), ("large", 10**9)]:
            tasks.start_soon(in_order, size, partial(job, name))
        await anyio.wait_all_tasks_blocked()
        assert "large" in begun and WORKERS_MAX < len(begun) < 50
        go.set()
    assert len(begun) == 101
