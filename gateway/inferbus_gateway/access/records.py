"""Keys and tenants' limits, as a keys file and Redis hold them. No I/O."""

import hashlib
import math
import secrets
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from inferbus.system.errors import quoted
from inferbus_gateway.access.identity import Identity, Role

FORMAT: Literal[1] = 1
KEY_PREFIX = "ibk1_"
EVERYONE = "*"  # its limits are for all tenants together
MAX_NAME_CHARS = 128
MAX_PATTERNS = 1024
MAX_RATE = 1e9


def is_name(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= MAX_NAME_CHARS and text.isprintable() and text != EVERYONE


def _checked_name(text: str) -> str:
    if not is_name(text):
        raise ValueError(f"expected 1 to {MAX_NAME_CHARS} printable characters, other than a lone {EVERYONE}")
    return text


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Name = Annotated[str, AfterValidator(_checked_name)]
Pattern = Annotated[str, Field(min_length=1, max_length=255)]
Rate = Annotated[float, Field(gt=0, le=MAX_RATE)]
Moment = Annotated[datetime, AfterValidator(lambda moment: moment if moment.tzinfo else moment.replace(tzinfo=UTC))]


class Key(BaseModel):
    name: Name
    tenant: Name
    role: Annotated[Literal["read", "infer", "deploy", "admin"], AnyCase]
    models: list[Pattern] = Field(min_length=1, max_length=MAX_PATTERNS)
    sha256: Annotated[str, AnyCase, Field(pattern="^[0-9a-f]{64}$")]
    created: Moment | None = None
    expires: Moment | None = None
    revoked: Moment | None = None

    def identity(self) -> Identity:
        expires_at = self.expires.timestamp() if self.expires else math.inf
        return Identity(self.name, self.tenant, Role[self.role.upper()], self.models, expires_at)

    def state(self, now: datetime) -> str:
        return "revoked" if self.revoked else "expired" if self.expires and self.expires <= now else "active"


class Quota(BaseModel):
    rate: Rate | None = None  # units a second, over all of the tenant's models
    burst: Annotated[int, Field(ge=1, le=MAX_RATE)] | None = None  # a second's worth, if not given
    unit: Annotated[Literal["requests", "rows"], AnyCase] = "requests"
    model_rates: dict[Pattern, Rate] = Field(
        default={}, max_length=MAX_PATTERNS
    )  # for each model that a pattern matches
    max_in_flight: Annotated[int, Field(ge=1, le=MAX_RATE)] | None = None
    best_priority: Annotated[int, Field(ge=1, le=MAX_RATE)] | None = None


class AccessConfig(BaseModel):
    format: Literal[1] = FORMAT
    keys: list[Key] = []
    limits: dict[str, Quota] = {}  # by tenant

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len({key.sha256 for key in self.keys}) < len(self.keys):
            raise ValueError("two keys have the same sha256")
        if (shared := self.limits.get(EVERYONE)) and (shared.max_in_flight or shared.best_priority):
            raise ValueError(f"the limits of {EVERYONE} may only be rates; give each tenant its own caps")
        return self


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_hex(32)


def digest_of(secret: bytes) -> str:
    """A key is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret).hexdigest()


def describe(error: pydantic.ValidationError) -> str:
    """Values are left out, since a key may have been pasted in."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{quoted(place)}: " * bool(place) + problem["msg"].removeprefix("Value error, ")
