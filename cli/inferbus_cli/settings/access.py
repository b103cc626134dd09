"""Who may call a gateway, and how they are protected on the way."""

from typing import Self

from pydantic import BaseModel, Field, model_validator

_APIS = "API,...:HEADER=VALUE"


class Access(BaseModel):
    keys_file: str = Field("", description="a file of hashed keys and limits, from `inferbus keys`; demands a key")
    require_keys: bool = Field(False, description="demand a key even before the first has been made")
    metrics_require_key: bool = Field(False, description="once there are keys, metrics need an admin's")
    jwt_key_set: str = Field("", description="the URL or file of an identity provider's JWKS; demands a key or a JWT")
    jwt_issuer: str = Field("", description="the iss that a JWT must have")
    jwt_audience: str = Field("", description="the aud that a JWT must have")
    jwt_tenant_claim: str = Field("tenant", description="the claim that names a JWT's tenant")
    jwt_role_claim: str = Field("role", description="the claim that names a JWT's role")
    jwt_models_claim: str = Field("models", description="the claim that lists a JWT's model patterns")
    http_restricted_api: list[str] = Field([], description=f"APIs that need a header, as {_APIS}; may be repeated")
    grpc_restricted_protocol: list[str] = Field([], description="the same, for triton-grpc-protocol-HEADER on gRPC")
    http_use_ssl: bool = Field(False, description="serve HTTP over TLS")
    http_use_ssl_mutual: bool = Field(False, description="serve HTTP over TLS, to clients with a certificate")
    http_server_cert: str = Field("", description="the certificate chain for HTTP, as PEM")
    http_server_key: str = Field("", description="the key of that certificate")
    http_root_cert: str = Field("", description="the authorities that sign HTTP clients' certificates")
    grpc_use_ssl: bool = Field(False, description="serve gRPC over TLS")
    grpc_use_ssl_mutual: bool = Field(False, description="serve gRPC over TLS, to clients with a certificate")
    grpc_server_cert: str = Field("", description="the certificate chain for gRPC, as PEM")
    grpc_server_key: str = Field("", description="the key of that certificate")
    grpc_root_cert: str = Field("", description="the authorities that sign gRPC clients' certificates")

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if 0 < sum(map(bool, (self.jwt_key_set, self.jwt_issuer, self.jwt_audience))) < 3:
            raise ValueError("JWTs need all of --jwt-key-set, --jwt-issuer and --jwt-audience")
        for protocol in ("http", "grpc"):
            self.tls_files(protocol)
        return self

    def tls_files(self, protocol: str) -> tuple[str, str, str] | None:
        """The certificate, its key, and the clients' authorities if TLS is mutual."""
        plain, mutual, certificate, key, root = (
            getattr(self, f"{protocol}_{name}")
            for name in ("use_ssl", "use_ssl_mutual", "server_cert", "server_key", "root_cert")
        )
        if not (plain or mutual):
            return None
        if not (certificate and key):
            raise ValueError(f"TLS needs --{protocol}-server-cert and --{protocol}-server-key")
        if mutual and not root:
            raise ValueError(f"--{protocol}-use-ssl-mutual needs --{protocol}-root-cert")
        return certificate, key, root if mutual else ""
