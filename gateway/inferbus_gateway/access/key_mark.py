"""The stream by which NATS remembers that a cluster has had keys, whatever becomes of Redis."""

import json
from typing import TYPE_CHECKING

from inferbus.errors import Code, InferError
from inferbus.keys_required import STREAM

if TYPE_CHECKING:  # `serve` loads no NATS client
    from inferbus.bus.nats.link import Link

TIMEOUT_S = 2

_NO_STREAM = 10059
_CONFIG = {"name": STREAM, "storage": "file", "max_msgs": 1}
_REPLICAS = 3


class KeyMark:
    """A call that JetStream does not clearly answer raises `InferError`."""

    def __init__(self, link: "Link") -> None:
        self.link = link

    async def is_set(self) -> bool:
        return await self._ask("INFO")

    async def set(self) -> None:
        if not await self.is_set():
            try:
                await self._ask("CREATE", _CONFIG | {"num_replicas": _REPLICAS})
            except InferError:  # not so many servers
                await self._ask("CREATE", _CONFIG)

    async def clear(self) -> None:
        await self._ask("DELETE")

    async def _ask(self, action: str, body: object = None) -> bool:
        """False if there is no such stream."""
        from inferbus.bus.nats.link import LINK_ERRORS

        payload = json.dumps(body).encode() if body else b""
        try:
            answer = json.loads(await self.link.request(f"$JS.API.STREAM.{action}.{STREAM}", payload, TIMEOUT_S))
        except LINK_ERRORS as failure:
            answer = {"error": {"description": str(failure) or "no answer"}}
        if (error := answer.get("error")) and error.get("err_code") != _NO_STREAM:
            problem = "cannot use JetStream, which remembers whether this cluster has had keys"
            raise InferError(Code.UNAVAILABLE, f"{problem}: {error.get('description')}")
        return not error
