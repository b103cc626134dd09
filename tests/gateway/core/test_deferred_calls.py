import asyncio

from inferbus_gateway.core.deferred_calls import DeferredCalls


async def turn(backlog, *names):
    """Give what ran at once, and what had run by the end of the turn."""
    ran = []
    for name in names:
        backlog.hurry(lambda name=name: ran.append(name))
    at_once = "".join(ran)
    await asyncio.sleep(0)
    return at_once, "".join(ran)


async def test_a_job_runs_at_once_only_while_jobs_come_singly():
    backlog = DeferredCalls()
    assert await turn(backlog, "a") == ("", "a")
    assert await turn(backlog, "b") == ("b", "b")
    assert await turn(backlog, "c", "d", "e") == ("c", "cde")
    assert await turn(backlog, "f", "g") == ("", "fg")


async def test_a_job_that_fails_stops_no_other(caplog):
    backlog = DeferredCalls()
    await turn(backlog, "a")
    for _ in range(2):
        backlog.hurry(lambda: 1 / 0)
    assert await turn(backlog, "b") == ("", "b")
    assert caplog.text.count("ZeroDivisionError") == 2
