"""Admits a request to a route, by its headers. No I/O."""

import hmac
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from inferbus.system.errors import Code, InferError, SetupError
from inferbus_gateway.access.identity import ANYONE, Api, Identity, Permission
from inferbus_gateway.access.trust import Peer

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


def http_restrictions(entries: Iterable[str]) -> dict[Api, Restriction]:
    return _read_restrictions(entries, "--http-restricted-api", "", Code.PERMISSION_DENIED, "API")


def grpc_restrictions(entries: Iterable[str]) -> dict[Api, Restriction]:
    return _read_restrictions(
        entries, "--grpc-restricted-protocol", "triton-grpc-protocol-", Code.UNAVAILABLE, "protocol"
    )


def _read_restrictions(entries: Iterable[str], flag: str, prefix: str, code: Code, noun: str) -> dict[Api, Restriction]:
    """The codes and the words of a refusal are Triton's. An entry holds a secret, so no message repeats it."""
    restrictions: dict[Api, Restriction] = {}
    known = {api: api for api in get_args(Api)}
    for entry in entries:
        if not (match := re.fullmatch(r"([^:]+):([\w.-]+)=(.+)", entry.strip(), re.ASCII)):
            raise SetupError(f"{flag} expects API,...:HEADER=VALUE")
        header = prefix + match[2]
        refusal = code, f"This {noun} is restricted, expecting header '{header}'"
        for name in match[1].lower().split(","):
            if (api := known.get(name.strip())) is None or api in restrictions:
                raise SetupError(f"{flag} may name each of these once: {', '.join(known)}")
            restrictions[api] = Restriction(header.lower().encode(), match[3].encode(), refusal)
    return restrictions
