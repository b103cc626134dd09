"""The configuration of nats-server and redis-server, for `inferbus up`, compose and Helm alike."""

import hashlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from inferbus.bus.nats_users import GATEWAY, OPERATOR, PRODUCER, WORKER
from inferbus.system.errors import SetupError
from inferbus_cli.launch.nats_accounts import SERVERS_ACCOUNT, accounts

MIN_KEY_CHARS = 32
FORMAT = 1

_KEY_CHECK = "inferbus-encryption.json"


def nats_users(producers: Iterable[str]) -> list[str]:
    return [GATEWAY, WORKER, OPERATOR, PRODUCER, *(f"{PRODUCER}-{name}" for name in dict.fromkeys(producers))]


def nats_config(
    passwords: Mapping[str, str],
    store: Path,
    *,
    storage_key: str,
    sync_each_write: bool,
    listen: str = "",
    store_limit_variable: str = "",
) -> str:
    """JSON, which nats-server reads as it does its own format. Only the name of a variable is not JSON."""
    _adopt_default_account(store)
    _check_storage_key(store, storage_key)
    jetstream = {"store_dir": str(store)}
    if storage_key:
        jetstream["key"] = storage_key
    if sync_each_write:
        jetstream["sync_interval"] = "always"
    if store_limit_variable:
        jetstream["max_file_store"] = f"${store_limit_variable}"
    options = {"accounts": accounts(passwords), "jetstream": jetstream} | ({"listen": listen} if listen else {})
    text = json.dumps(options, indent=1, ensure_ascii=False)
    return re.sub(r'(?m)^( *"max_file_store": )"(.*)"', r"\1\2", text)


def redis_config(password: str) -> str:
    return f'requirepass {json.dumps(password, ensure_ascii=False)}\nsave ""\n'


def new_secret() -> str:
    return secrets.token_hex(24)


def kept_secret(path: Path) -> str:
    """Read a password or key, making one first if the file is not there."""
    if not path.exists():
        write_private(path, f"{new_secret()}\n")
    try:
        secret = path.read_text("utf-8-sig", errors="surrogateescape").strip()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if not (secret and secret.isprintable()):
        raise SetupError(f"{path} must hold one line of text; remove it to have a new one made")
    return secret


def kept_storage_key(path: Path) -> str:
    if len(key := kept_secret(path)) < MIN_KEY_CHARS:
        raise SetupError(f"the key in {path} has {len(key)} characters; expected at least {MIN_KEY_CHARS}")
    return key


def write_private(path: Path, text: str) -> None:
    """A file that is already right is left alone, so that it may be on a read-only volume."""
    try:
        if path.is_file() and path.read_text(errors="replace").strip() == text.strip():
            return
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        fd, draft = tempfile.mkstemp(dir=path.parent)
        with open(fd, "w") as file:
            file.write(text)
            file.flush()
            os.fsync(fd)  # a key that is lost takes its data with it
        os.replace(draft, path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _adopt_default_account(store: Path) -> None:
    """JetStream files its streams by account, and NATS's default one can share nothing with producers' accounts."""
    old, new = store / "jetstream" / "$G", store / "jetstream" / SERVERS_ACCOUNT
    try:
        if old.is_symlink() or new.exists() or not any(old.glob("streams/*")):
            return
        if (store / _KEY_CHECK).exists():  # its keys are derived from the account's name
            raise SetupError(f"{old} is encrypted for NATS's default account, and cannot move; start from a new folder")
        old.rename(new)
        old.symlink_to(new.name)  # for a nats-server that still runs on the old configuration
    except OSError as error:
        raise SetupError(f"cannot move {old} to {new}: {error.strerror}") from None


def _check_storage_key(store: Path, key: str) -> None:
    """Given the wrong key or none, nats-server would start all the same, without what it had stored."""
    marker = store / _KEY_CHECK
    check = {"format": FORMAT, "key_check": hashlib.sha256(f"inferbus {key}".encode()).hexdigest()[:16]}
    if not marker.exists():
        if key:
            write_private(marker, json.dumps(check))
    elif marker.read_text(errors="replace").strip() != json.dumps(check):
        given = "another key" if key else "no key"
        raise SetupError(f"{store} is encrypted, and {given} is given; give the key it had, or start from a new folder")
