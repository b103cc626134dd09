"""A worker's life: load what is wanted, serve it, then drain and leave."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from inferbus.bus.base import Bus
from inferbus.errors import SetupError, quoted
from inferbus.memory.pool import Pool
from inferbus.registry.base import Registry
from inferbus_workers.loader import Loader
from inferbus_workers.model import Model
from inferbus_workers.reporter import Reporter
from inferbus_workers.repository import find_models

log = logging.getLogger(__name__)


class Worker:
    def __init__(self, bus: Bus, registry: Registry, pool: Pool, repositories: Sequence[Path], cores: int) -> None:
        self._models = {name: Model(name, folder) for name, folder in find_models(repositories).items()}
        self._reporter = Reporter(registry, self._models)
        self._loader = Loader(
            self._models, bus, pool, cores, self._reporter.note_state_change, self._reporter.note_count
        )

    async def start(self, names: Sequence[str] | None, exit_on_error: bool) -> None:
        """Load the named models, or all of them."""
        self._reporter.start()
        names = list(self._models) if names is None else names
        missing = [name for name in names if name not in self._models]
        for name in missing:
            log.error("cannot load model %s: the repository has only %s", quoted(name), quoted(list(self._models)))
        if not (missing and exit_on_error):
            await self._loader.load(name for name in names if name in self._models)
        if exit_on_error and (failed := [*missing, *self._loader.failures]):
            raise SetupError(
                f"cannot load {', '.join(map(quoted, failed))}, for the reasons above; "
                "to serve the other models anyway, pass --exit-on-error=false"
            )
        self._reporter.started = True
        self._reporter.note_state_change()

    async def stop(self, drain_s: float) -> None:
        await self._loader.cancel()
        try:
            async with asyncio.timeout(drain_s):
                await self._drain()
        except TimeoutError:
            log.warning("stopping with requests unanswered after %g s", drain_s)
        await self._reporter.leave()
        await asyncio.gather(*(model.stop() for model in self._models.values()))

    async def _drain(self) -> None:
        for model in self._models.values():
            model.begin_unloading()
        self._reporter.note_state_change()
        # Ensembles go first, because the requests that they hold still need their steps.
        for depth in sorted({model.depth for model in self._models.values()}, reverse=True):
            await asyncio.gather(*(model.drain() for model in self._models.values() if model.depth == depth))
