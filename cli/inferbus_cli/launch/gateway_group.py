"""`--gateways N`: this process becomes the coordinator of N gateway processes."""

import asyncio
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager

from inferbus.system import tasks
from inferbus.system.host import usable_memory_bytes
from inferbus_cli import OWN_COMMAND
from inferbus_cli.launch.addresses import addresses_of
from inferbus_cli.launch.health import answering_probes
from inferbus_cli.launch.lifecycle import settle_heap
from inferbus_cli.launch.supervisor import Program, Supervisor
from inferbus_cli.settings.flags import as_variables
from inferbus_cli.settings.server import MEMBER_VARIABLE, STOP_MARGIN_S, GatewaySettings
from inferbus_gateway.core.tracing.files import TraceFiles
from inferbus_gateway.multiprocess.acceptor import accepting
from inferbus_gateway.multiprocess.coordinator import GatewayCoordinator
from inferbus_gateway.ports import Address


async def run(settings: GatewaySettings, stopping: asyncio.Event) -> None:
    with Supervisor(stopping) as supervisor:
        async with running_group(settings, dict(os.environ), supervisor, stopping):
            settle_heap()
            await stopping.wait()


@asynccontextmanager
async def running_group(
    settings: GatewaySettings, inherited: dict[str, str], supervisor: Supervisor, stopping: asyncio.Event
) -> AsyncIterator[None]:
    tracing = settings.trace_options()
    coordinator = GatewayCoordinator(
        settings.gateways, TraceFiles(tracing.file) if tracing.writes_files else None, stopping
    )
    async with AsyncExitStack() as stack:
        stack.push_async_callback(coordinator.close)
        stack.push_async_callback(tasks.end_loops, tasks.spawn(coordinator.keep_watch()))
        stack.callback(os.close, counters := os.memfd_create("inferbus-counters"))
        addresses = await stack.enter_async_context(accepting(addresses_of(settings), coordinator.targets))
        probes = answering_probes(settings.health_address, settings.health_port, coordinator.why_not_ready)
        await stack.enter_async_context(probes)
        variables = inherited | as_variables(_of_one_process(settings, addresses))
        processes = [
            Program(
                f"gateway process {number}",
                [*OWN_COMMAND, "gateway"],
                variables | {MEMBER_VARIABLE: f"{number} {counters}"},
                new_input=coordinator.new_channel,
                descriptors=[counters],
            )
            for number in range(1, settings.gateways + 1)
        ]
        async with supervisor.running(processes, settings.exit_timeout_secs + STOP_MARGIN_S):
            yield


def _of_one_process(settings: GatewaySettings, addresses: Mapping[str, Address]) -> GatewaySettings:
    """Each has an equal share of the bounds that are the whole server's."""
    size, default_memory = settings.gateways, usable_memory_bytes() // 2
    queued_bytes = settings.max_queued_bytes or (settings.tensor_memory_bytes or default_memory) // 4
    total_bytes = settings.max_total_queued_bytes or settings.tensor_memory_bytes or default_memory
    shares = {
        "max_queued_requests": max(1, settings.max_queued_requests // size),
        "max_queued_bytes": max(1, queued_bytes // size),
        "max_total_queued_bytes": max(1, total_bytes // size),
        "tensor_memory_bytes": settings.tensor_memory_bytes or default_memory // size,
    }
    ports = {f"{protocol}_port": address.port for protocol, address in addresses.items()}
    return settings.model_copy(update=shares | ports | {"gateways": 1, "health_port": 0})
