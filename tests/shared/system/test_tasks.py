import asyncio
import contextlib

from inferbus.system import tasks


async def test_a_loop_that_swallows_one_cancellation_is_ended_all_the_same():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    task = tasks.spawn(stubborn())
    await asyncio.sleep(0)
    await tasks.end_loops(task)
    assert task.cancelled()


async def test_an_event_that_is_set_just_as_the_wait_runs_out_is_not_missed():
    event = asyncio.Event()
    waiting = asyncio.create_task(tasks.wait_for(event, 0))
    await asyncio.sleep(0)
    asyncio.get_running_loop().call_soon(event.set)
    assert await waiting
