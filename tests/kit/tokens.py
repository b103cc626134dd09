"""An identity provider's keys and tokens."""

import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa

ISSUER = "https://login.test"
SIGNERS = {"RS256": rsa.generate_private_key(65537, 2048), "ES256": ec.generate_private_key(ec.SECP256R1())}
PUBLIC = {
    name: jwt.get_algorithm_by_name(name).to_jwk(key.public_key(), as_dict=True) | {"kid": name}
    for name, key in SIGNERS.items()
}


def token(algorithm="RS256", key=None, kid=None, **changes):
    claims = {"iss": ISSUER, "aud": "bus", "exp": time.time() + 600, "tenant": "t", "role": "infer", "models": "e*"}
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    return jwt.encode(claims, key or SIGNERS.get(algorithm), algorithm, {"kid": kid or algorithm})
