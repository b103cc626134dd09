"""Holds one level of load on some models until their figures are steady."""

import asyncio
import itertools
import time
from collections.abc import Sequence

from inferbus.system.errors import InferError
from inferbus_loadtest.perf.breakdown import read_counters
from inferbus_loadtest.perf.loops import keep_busy, keep_rate
from inferbus_loadtest.perf.runs import Load, Mark, Run, summarise
from inferbus_loadtest.perf.target import Target
from inferbus_loadtest.perf.traffic import Traffic
from inferbus_loadtest.perf.windows import Answers, Rule, is_steady

MAX_IN_FLIGHT = 1024  # for each model in an open loop; more wait in the generator, and that wait counts
MAX_BACKLOG = 20_000  # with this many unanswered, an open loop ends early
LOOK_EVERY_S = 0.02
PAUSE_AFTER_ERROR_S = 0.005  # or callers that are refused at once would spin


async def measure(target: Target, traffic: Sequence[Traffic], load: Load, rule: Rule) -> list[Run]:
    """Each model gets the whole of `load`, all at once. Gives a run for each."""
    return await _Measurement(target, traffic, load, rule).run()


class _Measurement:
    def __init__(self, target: Target, traffic: Sequence[Traffic], load: Load, rule: Rule) -> None:
        self._target, self._traffic, self._load, self._rule = target, traffic, load, rule
        self._answers = [Answers() for _ in traffic]
        self._configs = {model: config for each in traffic for model, config in each.configs.items()}
        self._going = True
        self._looks, self._late_s = 0, 0.0

    async def run(self) -> list[Run]:
        async with asyncio.TaskGroup() as group:
            pairs = enumerate(zip(self._traffic, self._answers, strict=True))
            senders = [group.create_task(self._send(each, answers, seed)) for seed, (each, answers) in pairs]
            marks, steady = await self._watch()
            self._going = False
            await asyncio.wait(senders, timeout=self._rule.timeout_s)
            for sender in senders:
                sender.cancel()
        for answers in self._answers:
            if unanswered := answers.outstanding:
                answers.fail(f"no answer within {self._rule.timeout_s:g} s of the end", unanswered)
        # An open loop keeps every window: one that differs holds the very stall that it is there to show.
        agreeing = marks[-1 - self._rule.windows :] if steady and not self._load.rate else marks
        first, last = agreeing[0], agreeing[-1]
        return [
            summarise(self._target.protocol, each, self._load, answers, index, first, last, steady)
            for index, (each, answers) in enumerate(zip(self._traffic, self._answers, strict=True))
        ]

    async def _send(self, traffic: Traffic, answers: Answers, seed: int) -> None:
        calls, room, clock = itertools.cycle(traffic.calls), asyncio.Semaphore(MAX_IN_FLIGHT), time.monotonic

        async def send(began_at: float) -> None:
            answers.sent += 1
            try:
                if self._load.rate:
                    async with room:
                        await next(calls)()
                else:
                    await next(calls)()
            except InferError as error:
                answers.fail(error.message)
                await asyncio.sleep(PAUSE_AFTER_ERROR_S)
            else:
                answers.ended.append(clock())
                answers.began.append(began_at)

        if self._load.rate:
            await keep_rate(send, self._load.rate, lambda _: self._going, None if self._load.even else seed)
        else:
            await keep_busy(send, self._load.concurrency, lambda _: self._going)

    async def _watch(self) -> tuple[list[Mark], bool]:
        rule, callers = self._rule, self._load.concurrency
        # The first requests all leave together, so the warm-up lasts until they are back.
        await self._wait(rule.warm_up_s, callers, time.monotonic() + rule.warm_up_s + rule.most_s)
        marks = [await self._mark()]
        give_up_at = marks[0].edges[0].at + rule.most_s
        while True:
            whole = await self._wait(rule.window_s, max(rule.least_requests, 2 * callers), give_up_at)
            marks.append(await self._mark())
            steady = whole and all(
                is_steady(answers, [mark.edges[index] for mark in marks], rule, bool(self._load.rate))
                for index, answers in enumerate(self._answers)
            )
            if steady or not whole or time.monotonic() >= give_up_at:
                return marks, steady

    async def _wait(self, seconds: float, requests: int, give_up_at: float) -> bool:
        """Says whether that much time passed and every model ended that many requests."""
        opened_at = now = time.monotonic()
        goals = [answers.sent - answers.outstanding + requests for answers in self._answers]
        while now < opened_at + seconds or any(
            answers.sent - answers.outstanding < goal for answers, goal in zip(self._answers, goals, strict=True)
        ):
            await asyncio.sleep(LOOK_EVERY_S)
            self._looks += 1
            self._late_s += time.monotonic() - now - LOOK_EVERY_S
            now = time.monotonic()
            if now >= give_up_at or any(answers.outstanding > MAX_BACKLOG for answers in self._answers):
                return False
        return True

    async def _mark(self) -> Mark:
        counters, now = await read_counters(self._target, self._configs), time.monotonic()
        edges = [answers.edge(now) for answers in self._answers]
        return Mark(edges, counters, time.thread_time(), self._looks, self._late_s)
