"""Admits a request to a route, by its headers. No I/O."""

import hmac
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from inferbus.errors import Code, InferError
from inferbus_gateway.access.identity import ANYONE, Api, Identity, Permission
from inferbus_gateway.trust import Peer

AUTHORIZATION = b"authorization"


class Restriction(NamedTuple):
    """A header that one of Triton's flags demands."""

    header: bytes
    value: bytes
    refusal: tuple[Code, str]


@dataclass(frozen=True, slots=True)
class Guard:
    """There is one for each protocol."""

    identify: Callable[[bytes | None], Identity] = lambda _: ANYONE  # raises unless the Authorization header is good
    restrictions: Mapping[Api, Restriction] = field(default_factory=dict)

    def admit(self, peer: Peer, headers: Mapping[bytes, bytes], permission: Permission) -> None:
        """Give the peer its identity, or raise."""
        api, role, _ = permission
        if self.restrictions and (demanded := self.restrictions.get(api)):
            given = headers.get(demanded.header)
            if given is None or not hmac.compare_digest(given, demanded.value):
                raise InferError(*demanded.refusal)
        if role is not None:
            identity = peer.identity = self.identify(headers.get(AUTHORIZATION))
            if identity.role < role:
                identity.require_role(role)
