"""Where the brokers are, and how to prove who is calling. Servers and tool commands share these."""

from pydantic import BaseModel, Field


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
