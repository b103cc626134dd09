import asyncio
import json
import time

import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from inferbus.system import tasks
from inferbus.system.errors import Code, InferError, SetupError
from inferbus_gateway.access.guard import Keyring
from inferbus_gateway.access.identity import Role
from inferbus_gateway.access.tokens import Provider, Tokens
from kit.tokens import ISSUER, PUBLIC, token

SHARED = {"kty": "oct", "k": "c2VjcmV0" * 8, "kid": "HS256"}


class Verifier:
    def __init__(self, path, role_claim="role"):
        self.path, self.now = path, time.time()
        self.tokens = Tokens(
            Provider(str(path), ISSUER, "bus", "tenant", role_claim, "models"), lambda: self.keyring.forget()
        )
        self.keyring = Keyring(lambda: self.now, self.tokens.verify)
        self.keyring.close()

    def publish(self, *keys):
        self.path.write_text(json.dumps({"keys": keys}))

    def __call__(self, text):
        try:
            return self.keyring.identify(f"Bearer {text}".encode())
        except InferError as error:
            return error.code


@pytest.fixture
async def verify(tmp_path):
    (verifier := Verifier(tmp_path / "jwks.json")).publish(*PUBLIC.values(), SHARED)
    await verifier.tokens.start()
    return verifier


def test_a_token_gives_its_tenant_its_highest_role_and_its_models_until_it_expires(verify):
    found = verify(text := token("ES256", sub="ann", role=["staff", "deploy", "read"], models=["a*", "b"]))
    assert (found.name, found.tenant, found.role, found.models) == ("ann", "t", Role.DEPLOY, ("a*", "b"))
    verify.now += 700
    assert verify(text) is Code.UNAUTHENTICATED


@pytest.mark.parametrize(
    "faults",
    [
        {"iss": "https://other.test"},
        {"aud": "other"},
        {"aud": None},
        {"exp": None},
        {"exp": 1},
        {"exp": float("inf")},
        {"nbf": 2**40},
        {"algorithm": "none", "kid": "RS256"},
        {"algorithm": "HS256", "key": b"secret" * 8},
        {"algorithm": "HS256", "key": b"secret" * 8, "kid": "RS256"},
        {"algorithm": "ES256", "key": ec.generate_private_key(ec.SECP256R1())},
        {"kid": "unknown"},
    ],
)
def test_a_token_that_is_not_the_providers_or_not_for_here_and_now_is_refused(verify, faults):
    assert verify(token(**faults)) is Code.UNAUTHENTICATED


@pytest.mark.parametrize("claims", [{"tenant": ""}, {"tenant": "*"}, {"tenant": 1}, {"role": "x"}, {"models": None}])
def test_a_claim_that_is_missing_grants_nothing(verify, claims):
    assert verify(token(**claims)) is Code.PERMISSION_DENIED


async def test_a_nested_claim_is_found_by_its_path(verify):
    await (nested := Verifier(verify.path, "realm_access.roles")).tokens.start()
    assert nested(token(realm_access={"roles": ["read"]})).role is Role.READ


async def test_a_token_with_a_new_key_has_the_set_read_again_and_the_old_key_stops_working(verify):
    assert verify(old := token()).tenant == "t"
    verify.publish(PUBLIC["ES256"] | {"kid": "new"})
    following = tasks.spawn(verify.tokens.follow())
    while verify(token("ES256", kid="new")) is Code.UNAUTHENTICATED:
        await asyncio.sleep(0.01)
    await tasks.end_loops(following)
    assert verify(old) is Code.UNAUTHENTICATED


@pytest.mark.parametrize("text", ["", "[]", '{"keys": []}', '{"keys": [1]}', json.dumps({"keys": [SHARED]})])
async def test_a_file_without_a_public_key_stops_the_server(tmp_path, text):
    (tmp_path / "jwks.json").write_text(text)
    with pytest.raises(SetupError, match="cannot use the key set"):
        await Verifier(tmp_path / "jwks.json").tokens.start()


def test_a_key_set_is_not_fetched_without_tls():
    with pytest.raises(SetupError, match="https://"):
        Verifier("http://login.test/jwks.json")
