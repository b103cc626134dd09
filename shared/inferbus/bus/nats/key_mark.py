"""The stream by which NATS remembers that a cluster has had keys, whatever becomes of Redis."""

from inferbus.bus.nats import jetstream
from inferbus.bus.nats.link import Link
from inferbus.bus.nats_users import KEYS_STREAM
from inferbus.system.errors import Code, InferError

_NO_STREAM = 10059
_CONFIG = {"name": KEYS_STREAM, "storage": "file", "max_msgs": 1}


class NatsKeyMark:
    """A call that JetStream does not clearly answer raises `InferError`."""

    def __init__(self, link: Link) -> None:
        self._link = link

    @property
    def connected(self) -> bool:
        return self._link.connected

    async def is_set(self) -> bool:
        return await self._ask("INFO")

    async def set(self) -> None:
        if not await self.is_set():
            try:
                await self._ask("CREATE", _CONFIG | {"num_replicas": jetstream.REPLICAS})
            except InferError:  # not so many servers
                await self._ask("CREATE", _CONFIG)

    async def clear(self) -> None:
        await self._ask("DELETE")

    async def _ask(self, action: str, body: object = None) -> bool:
        """False if there is no such stream."""
        try:
            answer = await jetstream.ask(self._link, f"STREAM.{action}.{KEYS_STREAM}", body)
            if answer.get("error", {}).get("err_code") == _NO_STREAM:
                return False
            jetstream.checked(answer)
        except jetstream.JetStreamError as error:
            problem = "cannot use JetStream, which remembers whether this cluster has had keys"
            raise InferError(Code.UNAVAILABLE, f"{problem}: {error}") from None
        return True
