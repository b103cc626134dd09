"""Admits a request to a route by its headers, from a local copy of the keys. No I/O."""

import hmac
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

from inferbus.system.errors import Code, InferError, SetupError
from inferbus_gateway.access.identity import ANYONE, Api, Identity, Peer, Permission
from inferbus_gateway.access.records import Key, digest_of

MAX_REMEMBERED = 16384
MAX_HEADER_BYTES = 16384

AUTHORIZATION = b"authorization"


class Keyring:
    def __init__(self, clock: Callable[[], float], verify_token: Callable[[bytes], Identity] | None = None) -> None:
        self._verify_token = verify_token  # for JWTs
        self.is_closed = False  # once it is, it stays so
        self._is_open = False  # neither, until it is known whether there are keys
        self._clock = clock
        self._keys: dict[str, tuple[Key, Identity]] = {}  # by digest
        self._by_header: dict[bytes | None, Identity] = {}

    @property
    def is_known(self) -> bool:
        return self._is_open or self.is_closed

    def open(self) -> None:
        """There are no keys."""
        self._is_open = not self.is_closed

    def close(self) -> None:
        self.is_closed, self._is_open = True, False

    def replace(self, keys: Iterable[Key]) -> None:
        before, self._keys = self._keys, {}
        for key in keys:
            same, identity = before.get(key.sha256, (None, None))
            if identity is None or same != key:
                identity = key.identity()
                identity.revoked = key.revoked is not None
            else:
                del before[key.sha256]
            self._keys[key.sha256] = key, identity
        for _, outdated in before.values():
            outdated.revoked = True
        self.forget()

    def forget(self) -> None:
        self._by_header.clear()

    def identify(self, header: bytes | None) -> Identity:
        if self._is_open:
            return ANYONE
        identity = self._by_header.get(header) or self._look_up(header)
        if identity.expires_at != math.inf and identity.expires_at <= self._clock():
            raise unauthenticated("this key or token has expired; get a new one")
        return identity

    def _look_up(self, header: bytes | None) -> Identity:
        if not self.is_closed:
            raise InferError(Code.UNAVAILABLE, "this gateway has yet to read its keys from Redis; retry shortly")
        words = (header or b"").split()
        if len(words) != 2 or words[0].lower() != b"bearer" or len(header or b"") > MAX_HEADER_BYTES:
            raise unauthenticated("this server needs a key; send it as a Bearer token in the Authorization header")
        if known := self._keys.get(digest_of(words[1])):
            identity = known[1]
        elif self._verify_token is not None and words[1].count(b".") == 2:
            identity = self._verify_token(words[1])
        else:
            raise unauthenticated("this key is not known here; ask for one from `inferbus keys create`")
        if identity.revoked:
            raise revoked()
        if len(self._by_header) >= MAX_REMEMBERED:
            self.forget()
        self._by_header[header] = identity
        return identity


def unauthenticated(message: str) -> InferError:
    return InferError(Code.UNAUTHENTICATED, message)


def revoked() -> InferError:
    return unauthenticated("this key has been revoked; get a new one")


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
