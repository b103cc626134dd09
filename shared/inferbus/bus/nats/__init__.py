"""The bus of a cluster: a JetStream work queue for each model, and an inbox for each process."""

from collections.abc import Callable, Sequence

from inferbus.bus.base import Consumer, Delivery, Depth, OnReply, Ticket, queue_full
from inferbus.bus.nats import jetstream
from inferbus.bus.nats.consumer import PullConsumer
from inferbus.bus.nats.exporter import TensorExporter
from inferbus.bus.nats.fetcher import TensorFetcher
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.presence import Presence
from inferbus.bus.nats.replier import Replier
from inferbus.bus.nats.submitter import Submitter
from inferbus.protocol.messages import Request
from inferbus.protocol.tensors import Tensor
from inferbus.transfer.pool import Pool


class NatsBus:
    sends_handles = True

    def __init__(self, urls: str, pool: Pool) -> None:
        self.link = Link(urls)
        self._urls = urls
        self._storage_link: Link | None = None
        self.exporter = TensorExporter(self.link, pool)
        self._fetcher = TensorFetcher(self.link, self.exporter, pool)
        self._submitter = Submitter(self.link, self.exporter)
        self._replier = Replier(self.link, self.exporter, self._submitter)
        self._presence = Presence(self.link)
        self._consumers: dict[str, PullConsumer] = {}

    @property
    def connected(self) -> bool:
        return self.link.connected

    @property
    def storage_link(self) -> Link:
        """For streams on disk. A slow or full disk holds up every connection that uses one, so no request does."""
        if self._storage_link is None:
            self._storage_link = Link(self._urls)
            self._storage_link.start()
        return self._storage_link

    async def connect(self) -> None:
        """Connect now, or raise `InferError`. From then on the bus reconnects for ever."""
        await self.link.connect()
        await self.start()

    async def start(self) -> None:
        """Connect in the background, however long NATS takes to appear."""
        await self.exporter.start()
        await self._submitter.start()
        await self._presence.start()
        self.link.start()

    def submit(self, request: Request, on_reply: OnReply) -> Ticket:
        if (consumer := self._consumers.get(request.model)) and (ticket := consumer.take_own(request, on_reply)):
            return ticket
        if request.other_ids:  # the wire has no groups; its ensemble then sends the requests one by one
            raise queue_full(request.model)
        return self._submitter.submit(request, on_reply)

    async def consume(self, model: str, window: int, on_delivery: Callable[[Delivery], None]) -> Consumer:
        consumer = PullConsumer(self.link, self._replier, self._presence, model, window, on_delivery)
        self._consumers[model] = consumer
        await consumer.start()
        return consumer

    def consumes(self, model: str) -> bool:
        return model in self._consumers and not self._consumers[model].leaving

    async def fetch(self, tensors: Sequence[Tensor], tenant: str | None = None) -> list[Tensor]:
        return await self._fetcher.fetch(tensors, tenant)

    async def backlog(self, model: str) -> int:
        return await jetstream.backlog(self.link, model)

    async def depth(self, model: str) -> Depth:
        return await jetstream.depth(self.link, model)

    async def close(self) -> None:
        for consumer in self._consumers.values():
            await consumer.close()
        await self._submitter.close()
        await self.exporter.close()
        self._fetcher.close()
        if self._storage_link is not None:
            await self._storage_link.close()
        await self.link.close()
