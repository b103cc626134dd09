"""A caller's tenant, role, models and address, and what each route asks of them. No I/O."""

import enum
import fnmatch
import ipaddress
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple, Protocol

from inferbus.system.errors import Code, InferError, UnknownModelError, quoted

# The groups that Triton's --http-restricted-api and --grpc-restricted-protocol name.
Api = Literal[
    "health",
    "metadata",
    "inference",
    "shared-memory",
    "model-config",
    "model-repository",
    "statistics",
    "trace",
    "logging",
]

log = logging.getLogger(__name__)

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

# A web page or a proxy on this host connects from loopback, but speaks for somebody else.
# A service mesh's sidecar does too, and may add no more than X-Forwarded-Proto.
_RELAYED = (b"origin", b"forwarded", b"via", b"x-real-ip")
_RELAYED_PREFIX = b"x-forwarded-"


class Role(enum.IntEnum):
    """Each may do all that those before it may."""

    READ = 1
    INFER = 2
    DEPLOY = 3
    ADMIN = 4

    def __str__(self) -> str:
        return self.name.lower()


class Permission(NamedTuple):
    """Every HTTP route and gRPC method names one."""

    api: Api
    role: Role | None  # the least that will do; None needs no key
    action: str = ""  # its name in audit records, if it changes the server


PROBE = Permission("health", None)
MODEL_READY = Permission("health", Role.READ)
METADATA = Permission("metadata", Role.READ)
CONFIG = Permission("model-config", Role.READ)
STATISTICS = Permission("statistics", Role.READ)
INDEX = Permission("model-repository", Role.READ)
METRICS = Permission("statistics", Role.ADMIN)
INFER = Permission("inference", Role.INFER)
LIST_REGIONS = Permission("shared-memory", Role.INFER)
LOAD = Permission("model-repository", Role.DEPLOY, "model.load")
UNLOAD = Permission("model-repository", Role.DEPLOY, "model.unload")
REGISTER = Permission("shared-memory", Role.ADMIN, "shared_memory.register")
UNREGISTER = Permission("shared-memory", Role.ADMIN, "shared_memory.unregister")
TRACE = Permission("trace", Role.ADMIN, "settings.trace")
LOGGING = Permission("logging", Role.ADMIN, "settings.log")


class Identity:
    """What a tenant makes (a job, a sequence, a region) belongs to `tenant`, whichever of its keys made it."""

    __slots__ = ("_match", "expires_at", "models", "name", "revoked", "role", "tenant", "was_over_limit")

    def __init__(self, name: str, tenant: str, role: Role, models: Sequence[str], expires_at: float = math.inf) -> None:
        self.name = name  # of the key, or the subject of the token
        self.tenant = tenant
        self.role = role
        self.models = tuple(models)
        self.expires_at = expires_at
        self.revoked = False
        self.was_over_limit = False  # then its next request is screened before it is decoded
        self._match = re.compile("|".join(map(fnmatch.translate, models)) or "(?!)").match

    def sees(self, model: str) -> bool:
        return self._match(model) is not None

    def require_model(self, model: str) -> None:
        """The refusal is the same whether or not the model exists."""
        if self._match(model) is None:
            problem = f"{quoted(self.name)} may not use model {quoted(model)}"
            raise InferError(Code.PERMISSION_DENIED, f"{problem}; it is for {quoted(list(self.models))}")

    def require_role(self, role: Role, action: str = "this") -> None:
        if self.role < role:
            problem = f"{action} needs the role {role!s}"
            raise InferError(Code.PERMISSION_DENIED, f"{problem}; {quoted(self.name)} has the role {self.role!s}")

    def shown(self, error: Exception) -> Exception:
        """An unknown model's error, with the names of those that this caller may use."""
        if isinstance(error, UnknownModelError):
            return InferError(error.code, f"{error}; this server has {quoted(list(filter(self.sees, error.served)))}")
        return error


# Every caller of a server without keys. It alone has no tenant.
ANYONE = Identity("anyone", "", Role.ADMIN, ["*"])
# The caller of a route that needs no key, or one that has yet to be admitted.
NOBODY = Identity("nobody", "-", Role.READ, [])


class Peer(Protocol):
    """The caller of an HTTP route or a gRPC method."""

    protocol: ClassVar[str]  # HTTP or GRPC
    identity: Identity
    host: str

    @property
    def headers(self) -> Mapping[bytes, bytes]: ...

    def require_trust(self, action: str) -> None:
        """For a server without keys, which has only addresses to go by."""


def require_trust(action: str, host: str, headers: Mapping[bytes, bytes], trusted: Sequence[Network]) -> None:
    """For load overrides, which run code on every worker, and shared memory, which reads this host."""
    address = ipaddress.ip_address(host.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    relayed = any(header in _RELAYED or header.startswith(_RELAYED_PREFIX) for header in headers)
    if not (any(address in network for network in trusted) or (address.is_loopback and not relayed)):
        caller = f"a browser or proxy at {address}" if relayed else address
        raise InferError(
            Code.PERMISSION_DENIED,
            f"{action} is open only to callers on the gateway's own host; to allow {caller}, name it in --trust-peers",
        )


def as_infer_error(error: Exception) -> InferError:
    """A fault of ours is logged in full, and its caller still gets an answer."""
    if isinstance(error, InferError):
        return error
    log.error("handling a request failed", exc_info=error)
    return InferError(Code.INTERNAL, f"the gateway failed with {type(error).__name__}; see the server's log")
