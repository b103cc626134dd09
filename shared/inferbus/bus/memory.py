"""The bus of `inferbus serve`: requests and replies pass by reference."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from inferbus.bus.base import (
    MAX_QUEUED,
    Consumer,
    Delivery,
    Depth,
    Holdings,
    OnReply,
    Ticket,
    no_worker,
    queue_full,
    unknown_model,
)
from inferbus.bus.local import LocalDelivery
from inferbus.protocol.messages import Reply, Request, sequence_of
from inferbus.protocol.tensors import Tensor


class MemoryBus:
    connected = True
    sends_handles = False

    def __init__(self) -> None:
        self._queues: dict[str, _Queue] = {}
        self._background: dict[str, _Queue] = {}

    def submit(self, request: Request, on_reply: OnReply) -> Ticket:
        queue = (self._background if request.background else self._queues).get(request.model)
        if queue is None:
            raise unknown_model(request.model)
        if not queue.consumers:
            raise no_worker(request.model)
        entry, consumer = LocalDelivery(request, on_reply), queue.consumers[0]
        if not queue.waiting and consumer.holdings.in_window < consumer.window:
            entry.hand_to(consumer.on_delivery, consumer.holdings)
        elif len(queue.waiting) + consumer.holdings.unanswered >= MAX_QUEUED:
            raise queue_full(request.model)
        elif sequence_of(request) is not None:  # it may be what the requests in the window wait for
            consumer.take(entry)
        else:
            queue.waiting[entry] = time.monotonic_ns()
            entry.on_cancel = partial(queue.waiting.pop, entry)
            queue.wake()
        return entry

    async def consume(self, model: str, window: int, on_delivery: Callable[[Delivery], None]) -> Consumer:
        queues = (each.setdefault(model, _Queue()) for each in (self._queues, self._background))
        return _Consumers(*(_Consumer(queue, window, on_delivery) for queue in queues))

    def consumes(self, model: str) -> bool:
        return model in self._queues and bool(self._queues[model].consumers)

    async def fetch(self, tensors: Sequence[Tensor], tenant: str | None = None) -> list[Tensor]:
        return list(tensors)

    async def backlog(self, model: str) -> int:
        return sum(len(queues[model].waiting) for queues in (self._queues, self._background) if model in queues)

    async def depth(self, model: str) -> Depth:
        queues, now_ns = (
            [each[model] for each in (self._queues, self._background) if model in each],
            time.monotonic_ns(),
        )
        taken = sum(consumer.holdings.unanswered for queue in queues for consumer in queue.consumers)
        since_ns = min((next(iter(queue.waiting.values()), now_ns) for queue in queues), default=now_ns)
        return Depth(await self.backlog(model), taken, (now_ns - since_ns) / 1e9)

    async def close(self) -> None:
        self._queues.clear()
        self._background.clear()


class _Queue:
    def __init__(self) -> None:
        self.waiting: OrderedDict[LocalDelivery, int] = OrderedDict()  # since when
        self.consumers: list[_Consumer] = []
        self._awake = False

    def wake(self) -> None:
        if self.waiting and not self._awake:
            self._awake = True
            asyncio.get_running_loop().call_soon(self._deliver)

    def _deliver(self) -> None:
        self._awake = False
        for consumer in self.consumers:
            while self.waiting and consumer.holdings.in_window < consumer.window:
                entry, since_ns = self.waiting.popitem(last=False)
                entry.queued_ns = time.monotonic_ns() - since_ns
                consumer.take(entry)
        while self.waiting and not self.consumers:
            entry, _ = self.waiting.popitem(last=False)
            entry.respond(Reply.failure(no_worker(entry.request.model)))


class _Consumer:
    def __init__(self, queue: _Queue, window: int, on_delivery: Callable[[Delivery], None]) -> None:
        self.window = window
        self.holdings = Holdings(queue.wake)
        self._queue = queue
        self.on_delivery = on_delivery
        queue.consumers.append(self)
        queue.wake()

    def take(self, entry: LocalDelivery) -> None:
        entry.on_cancel = None
        entry.hand_to(self.on_delivery, self.holdings)

    def resize(self, window: int, takes_all_waiting: bool) -> None:
        self.window = MAX_QUEUED if takes_all_waiting else window
        self._queue.wake()

    def leave(self) -> None:
        self._queue.consumers.remove(self)
        self._queue.wake()


class _Consumers:
    def __init__(self, live: _Consumer, background: _Consumer) -> None:
        self._live = live
        self._background = background

    def resize(self, window: int, takes_all_waiting: bool) -> None:
        self._live.resize(window, takes_all_waiting)
        self._background.resize(window, takes_all_waiting=False)

    async def drain(self) -> None:
        self._live.leave()
        self._background.leave()
        await self._live.holdings.wait_until_idle()
        await self._background.holdings.wait_until_idle()
