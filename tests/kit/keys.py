"""Keys made without the command, which takes a second to start."""

from inferbus_gateway.access.key_file import editing
from inferbus_gateway.access.records import Key, Quota, digest_of, new_secret


def add_key(path, name, role="infer", models=("*",), limits=None, **fields):
    secret = new_secret()
    key = Key(**{"tenant": name} | fields, name=name, role=role, models=models, sha256=digest_of(secret.encode()))
    with editing(path) as book:
        book.keys.append(key)
        if limits:
            book.limits[key.tenant] = Quota(**limits)
    return secret


def bearer(secret):
    return {"authorization": f"Bearer {secret}"} if secret else {}
