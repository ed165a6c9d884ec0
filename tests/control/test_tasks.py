import asyncio

import pytest

from sparsesync.control.tasks import Together


async def fail():
    await asyncio.sleep(0)
    raise KeyError


@pytest.mark.parametrize("body_s", [0, 60])
async def test_the_first_error_ends_the_body_and_the_others(body_s):
    with pytest.raises(KeyError):
        async with Together() as group:
            other = group.create_task(asyncio.sleep(60))
            group.create_task(fail())
            await asyncio.sleep(body_s)
    assert other.cancelled()
    assert asyncio.current_task().cancelling() == 0


async def test_it_waits_for_all_unless_the_body_fails():
    async with Together() as group:
        task = group.create_task(asyncio.sleep(0.01, "done"))
    assert task.result() == "done"
    with pytest.raises(ValueError):
        async with Together() as group:
            task = group.create_task(asyncio.sleep(60))
            raise ValueError
    assert task.cancelled()


@pytest.mark.parametrize("body_s", [0, 60])
@pytest.mark.parametrize("turns", range(12))
async def test_a_retrying_caller_can_be_cancelled_at_any_moment(turns, body_s):
    async def retrying():
        for _ in range(20):
            try:
                async with Together() as group:
                    group.create_task(fail())
                    group.create_task(asyncio.sleep(60))
                    await asyncio.sleep(body_s)
            except KeyError:
                continue

    task = asyncio.create_task(retrying())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
