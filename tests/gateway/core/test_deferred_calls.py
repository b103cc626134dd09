import asyncio

from inferbus_gateway.core.context import DeferredCalls


async def turn(calls, *names):
    """Give what ran at once, and what had run by the end of the turn."""
    ran = []
    for name in names:
        calls.hurry(lambda name=name: ran.append(name))
    at_once = "".join(ran)
    await asyncio.sleep(0)
    return at_once, "".join(ran)


async def test_a_job_runs_at_once_only_while_jobs_come_singly():
    calls = DeferredCalls()
    assert await turn(calls, "a") == ("", "a")
    assert await turn(calls, "b") == ("b", "b")
    assert await turn(calls, "c", "d", "e") == ("c", "cde")
    assert await turn(calls, "f", "g") == ("", "fg")


async def test_a_job_that_fails_stops_no_other(caplog):
    calls = DeferredCalls()
    await turn(calls, "a")
    for _ in range(2):
        calls.hurry(lambda: 1 / 0)
    assert await turn(calls, "b") == ("", "b")
    assert caplog.text.count("ZeroDivisionError") == 2
