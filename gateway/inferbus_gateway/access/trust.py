"""Who may load overrides and use shared memory. The first runs code on every worker; the second reads this host."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Protocol

from inferbus.system.errors import Code, InferError
from inferbus_gateway.access.identity import Identity

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# A web page or a proxy on this host connects from loopback, but speaks for somebody else.
# A service mesh's sidecar does too, and may add no more than X-Forwarded-Proto.
_RELAYED = (b"origin", b"forwarded", b"via", b"x-real-ip")
_RELAYED_PREFIX = b"x-forwarded-"


class Peer(Protocol):
    """The caller of an HTTP route or a gRPC method."""

    identity: Identity

    @property
    def host(self) -> str: ...

    def require_trust(self, action: str) -> None:
        """For a server without keys, which has only addresses to go by."""


def require_trust(action: str, host: str, headers: Mapping[bytes, bytes], trusted: Sequence[Network]) -> None:
    address = ipaddress.ip_address(host.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    relayed = any(header in _RELAYED or header.startswith(_RELAYED_PREFIX) for header in headers)
    if not (any(address in network for network in trusted) or (address.is_loopback and not relayed)):
        caller = f"a browser or proxy at {address}" if relayed else address
        raise InferError(
            Code.PERMISSION_DENIED,
            f"{action} is open only to callers on the gateway's own host; to allow {caller}, name it in --trust-peers",
        )
