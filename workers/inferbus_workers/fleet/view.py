"""The rest of the fleet, as one worker sees it."""

import logging

from inferbus.registry import audit, orders, rollouts
from inferbus.registry.base import Registry
from inferbus.registry.records import ModelRecord
from inferbus.registry.rollouts import Rollout
from inferbus.system import tasks
from inferbus.system.errors import InferError, quoted

log = logging.getLogger(__name__)


class FleetView:
    def __init__(self, registry: Registry, worker_id: str) -> None:
        self.registry = registry
        self.worker_id = worker_id
        self._rolled_back: dict[str, tuple[str, Rollout]] = {}  # by model: which revision, and what follows it
        self._telling: set[str] = set()

    def others(self, model: str) -> dict[str, ModelRecord]:
        workers = self.registry.catalog.workers
        return {each.id: each.models[model] for each in workers if each.id != self.worker_id and model in each.models}

    def peers(self, model: str) -> list[ModelRecord]:
        """Of the other workers on the model's queue, those that mean to stay."""
        return [record for record in self.others(model).values() if record.staying]

    def rollout(self, model: str) -> Rollout | None:
        stored = self.registry.catalog.rollout(model)
        if stored and (own := self._rolled_back.get(model)) and own[0] == stored.revision:
            return own[1]
        return stored

    def roll_back(self, model: str, rollout: Rollout, newest: int, reason: str) -> None:
        """Here at once, and in the rest of the fleet as soon as Redis or NATS can be told."""
        log.warning("rolling model %s back to version %d: %s", quoted(model), rollout.stable, reason)
        self._rolled_back[model] = rollout.revision, rollout.ended("rolled back", newest, reason)
        self.tell_rollbacks()

    def tell_rollbacks(self) -> None:
        for model in self._rolled_back.keys() - self._telling:
            self._telling.add(model)
            tasks.spawn(self._tell(model))

    async def _tell(self, model: str) -> None:
        key, (failed, ended) = rollouts.PREFIX + model, self._rolled_back[model]
        try:
            async with orders.turn(self.registry, key):
                await self.registry.refresh()  # after an outage, the copy may lack what the operator has done
                if self._revision_of(model) == failed:
                    await self.registry.put_order(key, ended.model_dump_json())
                if self._revision_of(model) == ended.revision:
                    actor = audit.Actor("automatic", f"worker {self.worker_id}")
                    await audit.record(self.registry, actor, "rollout.rollback", model, detail=ended.reason)
            if self._rolled_back[model][1] is ended:
                del self._rolled_back[model]
        except InferError:
            if self._revision_of(model) == failed:  # so that it reaches NATS, and outlasts this worker
                self.registry.amend_order(key, ended.model_dump_json())
        finally:
            self._telling.remove(model)

    def _revision_of(self, model: str) -> str:
        stored = self.registry.catalog.rollout(model)
        return stored.revision if stored else ""
