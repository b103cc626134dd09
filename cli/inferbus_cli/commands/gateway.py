"""`inferbus gateway`. The coordinator of a group serves no request, so it loads none of what would."""

import asyncio

from inferbus_cli.settings.server import GatewaySettings


async def run(settings: GatewaySettings, stopping: asyncio.Event) -> None:
    if settings.gateways > 1:
        from inferbus_cli.launch import gateway_group

        await gateway_group.run(settings, stopping)
    else:
        from inferbus_cli.launch import gateway_process

        await gateway_process.run(settings, stopping)
