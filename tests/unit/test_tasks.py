import asyncio
import contextlib

from inferbus import tasks


async def test_a_loop_that_swallows_one_cancellation_is_ended_all_the_same():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    task = tasks.spawn(stubborn())
    await asyncio.sleep(0)
    await tasks.end_loops(task)
    assert task.cancelled()
