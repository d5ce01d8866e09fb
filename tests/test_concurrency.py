import asyncio
from contextlib import suppress

import pytest

from cosmo_deerflow.concurrency import MAX_WAITING_BYTES, BackgroundTasks, Limiter, Shares
from cosmo_deerflow.errors import Overloaded


async def line_up(limiter, owners, size=0):
    served = []

    async def wait(owner):
        async with limiter.hold(owner=owner, size=size):
            served.append(owner)

    waiters = [asyncio.create_task(wait(owner)) for owner in owners]
    await asyncio.sleep(0)
    return served, waiters


async def test_a_newcomer_gets_the_next_slot_and_room_in_a_full_queue():
    limiter = Limiter(1, 1000)
    await limiter.acquire(owner="a")
    served, waiters = await line_up(limiter, ["a"] * 1001 + ["b", "b", "c"])
    limiter.release()
    refused = [isinstance(end, Overloaded) for end in await asyncio.gather(*waiters, return_exceptions=True)]
    assert served[:6] == ["b", "c", "a", "b", "a", "a"]
    assert refused == [False] * 997 + [True] * 4 + [False] * 3
    assert (limiter.taken, limiter.waiting) == (0, 0)


async def test_the_queue_is_bounded_in_bytes():
    limiter = Limiter(1, 1000)
    await limiter.acquire()
    served, waiters = await line_up(limiter, "aaaaaab", MAX_WAITING_BYTES // 4)
    limiter.release()
    await asyncio.gather(*waiters, return_exceptions=True)
    assert sorted(served) == list("aaab")


async def test_an_overdrawn_slot_is_paid_back_before_anyone_is_served():
    limiter = Limiter(1, 1)
    await limiter.acquire()
    limiter.overdraw()
    served, waiters = await line_up(limiter, "a")
    limiter.release()
    await asyncio.sleep(0)
    assert served == []
    limiter.release()
    await waiters[0]


def test_one_owner_cannot_take_all_shares():
    shares = Shares(1, "things")
    with shares.hold("a"), shares.hold("b"):
        for owner in "ac":
            with pytest.raises(Overloaded), shares.hold(owner):
                pass


async def test_a_background_tasks_failure_is_logged(caplog):
    async def fail():
        raise KeyError("lost")

    tasks = BackgroundTasks()
    tasks.spawn(fail())
    await tasks.close(1)
    assert "fail failed" in caplog.text and "KeyError" in caplog.text


async def test_closing_ends_a_task_that_swallowed_its_cancellation():
    async def stubborn():
        with suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.Future()

    tasks = BackgroundTasks()
    task = tasks.spawn(stubborn())
    await asyncio.sleep(0)
    await tasks.close()
    assert task.cancelled()
