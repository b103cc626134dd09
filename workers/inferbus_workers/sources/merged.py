"""All of a worker's sources, seen as one."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence

from inferbus.errors import SetupError, quoted
from inferbus_workers.sources.base import Offer, Source

log = logging.getLogger(__name__)


class Sources:
    def __init__(self, repositories: Sequence[Source]) -> None:
        self.offers: Mapping[str, Offer] = {}
        self.on_change: list[Callable[[], None]] = []  # `offers` has; a folder's offer outlasts changes to its files
        self._repositories = repositories
        self._scanning = asyncio.Lock()
        self._problem = ""

    async def start(self) -> None:
        self._offer(await self._scan())

    async def refresh(self) -> None:
        async with self._scanning:  # or an older reading could land last
            try:
                self._offer(await self._scan())
                self._problem = ""
            except SetupError as error:  # a repository that cannot be read is no reason to unload anything
                if str(error) != self._problem:
                    log.error("%s; the models stay as they are", error)
                self._problem = str(error)

    async def _scan(self) -> dict[str, Offer]:
        offers: dict[str, Offer] = {}
        holders: dict[str, Source] = {}
        for source in self._repositories:
            for name, offer in (await source.scan()).items():
                if name in offers:
                    first = holders[name].where
                    raise SetupError(f"model {quoted(name)} is in both {first} and {source.where}; keep one")
                offers[name], holders[name] = offer, source
        return offers

    def _offer(self, offers: Mapping[str, Offer]) -> None:
        if offers != self.offers:
            self.offers = offers
            for callback in self.on_change:
                callback()
