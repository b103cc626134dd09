"""Where a gateway's settings have it listen."""

from inferbus_cli.settings.server import FrontendSettings
from inferbus_gateway.ports import Address


def addresses_of(settings: FrontendSettings) -> dict[str, Address]:
    """By protocol."""
    addresses = {
        "http": Address(settings.http_address, settings.http_port, settings.reuse_http_port),
        "grpc": Address(settings.grpc_address, settings.grpc_port, settings.reuse_grpc_port),
        "metrics": Address(settings.metrics_address or settings.http_address, settings.metrics_port),
    }
    return {protocol: address for protocol, address in addresses.items() if getattr(settings, f"allow_{protocol}")}
