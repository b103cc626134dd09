"""Where the brokers are, and how to prove who is calling. Servers and tool commands share these."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,32}", name):
        raise ValueError("expected 1 to 32 of A-Z a-z 0-9 _ -")
    return name


class Producers(BaseModel):
    producer: list[Annotated[str, AfterValidator(_checked_name)]] = Field(
        [], description="also make the NATS user producer-NAME, which sees only its own work; may be repeated"
    )


class NatsSettings(BaseModel):
    nats: str = Field("", description="NATS URLs, with commas between; that of a running `inferbus up` if not given")
    nats_password_file: str = Field("", description="a file with the password of the URL's user, or else a token")
    nats_creds_file: str = Field("", description="a .creds file, with a user's JWT and seed")
    nats_nkey_file: str = Field("", description="a file with a user's nkey seed")
    nats_ca_file: str = Field("", description="the authorities to trust for NATS, as PEM; turns TLS on")
    nats_cert_file: str = Field("", description="a client certificate for NATS, as PEM; turns TLS on")
    nats_key_file: str = Field("", description="the key of that certificate")


class RedisSettings(BaseModel):
    redis: str = Field("", description="Redis URL; that of a running `inferbus up` if not given")
    redis_password_file: str = Field("", description="a file with the password for Redis")
    redis_ca_file: str = Field("", description="the authorities to trust for Redis, as PEM; turns TLS on")
    redis_cert_file: str = Field("", description="a client certificate for Redis, as PEM; turns TLS on")
    redis_key_file: str = Field("", description="the key of that certificate")


class Brokers(RedisSettings, NatsSettings):
    pass
