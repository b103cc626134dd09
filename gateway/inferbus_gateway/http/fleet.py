"""The HTTP routes of `inferbus status`, `inferbus rollout`, activity and drift."""

from collections.abc import Awaitable
from typing import Any

from inferbus.registry.rollouts import PREFIX
from inferbus_gateway.access.identity import Permission, Role
from inferbus_gateway.activity.monitor import ActivityMonitor, FleetActivity
from inferbus_gateway.core.service import Service
from inferbus_gateway.fleet.drift import Drift, drift_of_versions, reset_baseline
from inferbus_gateway.fleet.rollouts import Command, Rollouts, RolloutStatus, read_command
from inferbus_gateway.fleet.status import Fleet, status
from inferbus_gateway.http.control import read_body
from inferbus_gateway.http.exchange import Exchange

ROLL_OUT = Permission("model-repository", Role.DEPLOY, "rollout.change")
RESET_BASELINE = Permission("model-repository", Role.DEPLOY, "drift.baseline")


class FleetRoutes:
    def __init__(self, service: Service, monitor: ActivityMonitor) -> None:
        self._monitor = monitor
        self._service = service
        self._rollouts = Rollouts(service.registry)

    def status(self, exchange: Exchange) -> Awaitable[Fleet]:
        return status(self._service, exchange.identity)

    def activity(self, exchange: Exchange) -> Awaitable[FleetActivity]:
        return self._monitor.report(exchange.identity)

    def rollouts(self, exchange: Exchange) -> Awaitable[list[RolloutStatus]]:
        names = [key.removeprefix(PREFIX) for key in self._service.registry.catalog.orders if key.startswith(PREFIX)]
        return self._rollouts.describe(sorted(filter(exchange.identity.sees, names)))

    def roll_out(self, exchange: Exchange, model: str) -> Awaitable[list[RolloutStatus]]:
        return self._apply(exchange, model, read_command(read_body(exchange, dict[str, Any])))

    def drift(self, exchange: Exchange) -> Awaitable[list[Drift]]:
        caller = exchange.identity  # one who may deploy a model could read its requests anyway
        return drift_of_versions(self._service.registry, caller.sees, with_medians=caller.role >= Role.DEPLOY)

    async def reset_baseline(self, exchange: Exchange, model: str) -> list[Drift]:
        async with self._service.auditor.recording(exchange, RESET_BASELINE, model):
            await reset_baseline(self._service.registry, model)
        return await drift_of_versions(self._service.registry, lambda name: name == model, with_medians=True)

    async def _apply(self, exchange: Exchange, model: str, command: Command) -> list[RolloutStatus]:
        action = ROLL_OUT._replace(action=f"rollout.{command.action}")
        detail = command.model_dump_json(exclude={"action"}, exclude_defaults=True)
        async with self._service.auditor.recording(exchange, action, model, detail.strip("{}")):
            await self._rollouts.apply(model, command)
        return await self._rollouts.describe([model])
