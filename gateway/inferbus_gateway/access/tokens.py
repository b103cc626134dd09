"""JWTs from an identity provider, verified against its key set."""

import asyncio
import http.client
import json
import logging
import urllib.request
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import jwt

from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, SetupError, quoted
from inferbus.system.urls import without_credentials
from inferbus_gateway.access.guard import unauthenticated
from inferbus_gateway.access.identity import Identity, Role
from inferbus_gateway.access.records import MAX_NAME_CHARS, MAX_PATTERNS, is_name

log = logging.getLogger(__name__)

LEEWAY_S = 5  # for the provider's clock
REFRESH_S = 300
MIN_REFRESH_S = 5  # however many tokens name a key that is not in the set
FETCH_TIMEOUT_S = 5
MAX_KEY_SET_BYTES = 2**20

# No HS256: a key set is public, so anyone could sign with a secret in it.
_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_ROLES = {str(role): role for role in Role}


@dataclass(frozen=True)
class Provider:
    key_set: str  # a URL or a file
    issuer: str
    audience: str
    tenant_claim: str
    role_claim: str
    models_claim: str


class Tokens:
    def __init__(self, provider: Provider, on_new_keys: Callable[[], None]) -> None:
        self._provider = provider
        self._on_new_keys = on_new_keys
        self._keys: list[jwt.PyJWK] = []
        self._lacks_key = asyncio.Event()
        self._is_url = "://" in provider.key_set
        self._shown = without_credentials(provider.key_set) if self._is_url else provider.key_set
        if self._is_url and not _is_safe(provider.key_set):
            raise SetupError(f"--jwt-key-set is at {self._shown}; expected an https:// URL, or a file")

    async def start(self) -> None:
        """A provider that is down must not stop a gateway, whose own keys still work. A bad file must."""
        if (problem := await self._refresh()) and not self._is_url:
            raise SetupError(problem)

    async def follow(self) -> None:
        while True:
            await tasks.wait_for(self._lacks_key, REFRESH_S if self._keys else 0)
            self._lacks_key.clear()
            if problem := await self._refresh():
                log.warning(problem)
            await asyncio.sleep(MIN_REFRESH_S)

    def verify(self, token: bytes) -> Identity:
        provider = self._provider
        try:
            claims = jwt.decode(
                token,
                self._key_for(jwt.get_unverified_header(token).get("kid")),
                _ALGORITHMS,
                {"require": ["exp", "iss", "aud"]},
                audience=provider.audience,
                issuer=provider.issuer,
                leeway=LEEWAY_S,
            )
            expires_at = float(claims["exp"]) + LEEWAY_S
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError, RecursionError) as error:
            raise unauthenticated(f"this token is not valid: {quoted(str(error))}; get a new one") from None
        tenant, models = _claim(claims, provider.tenant_claim), _words(_claim(claims, provider.models_claim))
        roles = [_ROLES[word] for word in _words(_claim(claims, provider.role_claim)) if word in _ROLES]
        if not is_name(tenant):
            raise _lacking("tenant", provider.tenant_claim, f"a name of at most {MAX_NAME_CHARS} characters")
        if not roles:
            raise _lacking("role", provider.role_claim, " or ".join(_ROLES))
        if not 0 < len(models) <= MAX_PATTERNS:
            raise _lacking("models", provider.models_claim, f"1 to {MAX_PATTERNS} patterns of model names")
        return Identity(claims.get("sub") or tenant, tenant, max(roles), models, expires_at)

    def _key_for(self, key_id: object) -> jwt.PyJWK:
        for key in self._keys:
            if key.key_id == key_id or (key_id is None and len(self._keys) == 1):
                return key
        self._lacks_key.set()
        if not self._keys:
            raise InferError(Code.UNAVAILABLE, "this gateway has yet to read the provider's key set; retry shortly")
        raise unauthenticated(f"this token's key, {quoted(key_id)}, is not in the provider's set; if it is new, retry")

    async def _refresh(self) -> str:
        """Gives what went wrong, in which case the last keys stand."""
        try:
            entries = json.loads(await asyncio.to_thread(self._fetch))["keys"]
            signing = jwt.PyJWKSet([entry for entry in entries if entry.get("use", "sig") == "sig"]).keys
            if not (keys := [key for key in signing if key.algorithm_name in _ALGORITHMS]):
                raise ValueError(f"it has no key for any of {', '.join(_ALGORITHMS)}")
        except (KeyError, TypeError, AttributeError):
            return f'cannot use the key set at {self._shown}: expected a JWKS, which is like {{"keys": [...]}}'
        except (OSError, ValueError, http.client.HTTPException, jwt.PyJWTError) as error:
            return f"cannot use the key set at {self._shown}: {error}"
        self._keys = keys
        self._on_new_keys()
        return ""

    def _fetch(self) -> bytes:
        source = self._provider.key_set
        if not self._is_url:
            return Path(source).read_bytes()
        request = urllib.request.Request(source, headers={"User-Agent": "inferbus"})
        with urllib.request.urlopen(request, timeout=FETCH_TIMEOUT_S) as response:
            if not _is_safe(response.url):
                raise ValueError("it redirects to a URL without TLS")
            return bytes(response.read(MAX_KEY_SET_BYTES))


def _is_safe(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in ("localhost", "127.0.0.1", "::1"))


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A name may be a URL with dots in it, or a path such as realm_access.roles."""
    if name in claims:
        return claims[name]
    first, _, rest = name.partition(".")
    return _claim(claims[first], rest) if isinstance(claims.get(first), dict) else None


def _words(value: object) -> list[str]:
    words = value.split() if isinstance(value, str) else value if isinstance(value, list) else []
    return [word for word in words if isinstance(word, str)]


def _lacking(what: str, claim: str, expected: str) -> InferError:
    return InferError(Code.PERMISSION_DENIED, f"this token names no {what}; its claim {claim!r} should be {expected}")
