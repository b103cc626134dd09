"""Finds a bucket's credentials where Triton does, and gives them as obstore's settings.

With none, obstore would ask the cloud's metadata address. That happens only on request: otherwise reads are anonymous.
"""

import configparser
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferbus.system.errors import SetupError, quoted
from inferbus_workers.repository.addresses import Address

Variables = Mapping[str, str]

CREDENTIAL_FILE_VARIABLE = "TRITON_CLOUD_CREDENTIAL_PATH"

# Each group names a way to sign in that obstore reads from the environment by itself.
_AWS_WAYS = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
)
_GOOGLE_WAYS = (("GOOGLE_SERVICE_ACCOUNT",), ("GOOGLE_SERVICE_ACCOUNT_KEY",), ("GOOGLE_BEARER_TOKEN",))
_AZURE_WAYS = (
    ("AZURE_STORAGE_ACCOUNT_KEY",),
    ("AZURE_STORAGE_SAS_TOKEN",),
    ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_CLIENT_SECRET"),
    ("AZURE_CLIENT_ID", "AZURE_TENANT_ID", "AZURE_FEDERATED_TOKEN_FILE"),
)


def settings_for(address: Address, variables: Variables, cloud_identity: bool) -> dict[str, Any]:
    find = {"s3": _for_s3, "gs": _for_google, "as": _for_azure}[address.scheme]
    settings, signs_in = find(address, _entry_for(address, variables), variables)
    given = {key: value for key, value in settings.items() if value}
    return given if signs_in or cloud_identity else given | {"skip_signature": True}


def _for_s3(address: Address, entry: Any, variables: Variables) -> tuple[dict[str, Any], bool]:
    listed = entry or {}
    profile = _aws_profile(listed.get("profile") or variables.get("AWS_PROFILE") or "default", variables)
    from_variables = [variables.get(f"AWS_{name}") for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")]
    choices = (
        [listed.get(name) for name in ("key_id", "secret_key", "session_token")],
        [None] if listed.get("profile") else from_variables,
        [profile.get(f"aws_{name}") for name in ("access_key_id", "secret_access_key", "session_token")],
    )
    key, secret, token = next((each for each in choices if each[0] and each[1]), ("", "", ""))
    regions = (listed.get("region"), variables.get("AWS_REGION"), variables.get("AWS_DEFAULT_REGION"))
    region = next(filter(None, regions), profile.get("region", ""))
    settings = {"access_key_id": key, "secret_access_key": secret, "session_token": token or "", "region": region}
    # The second endpoint, or a variable of that name would win over the address.
    settings |= {"endpoint": address.endpoint, "aws_endpoint_url_s3": address.endpoint}
    return settings, bool(key) or _has_any(_AWS_WAYS, variables)


def _for_google(address: Address, entry: Any, variables: Variables) -> tuple[dict[str, str], bool]:
    path = entry or variables.get("GOOGLE_APPLICATION_CREDENTIALS", "")
    by_gcloud = _home(variables) / ".config/gcloud/application_default_credentials.json"
    path = path or (str(by_gcloud) if by_gcloud.is_file() else "")
    return {"application_credentials": path}, bool(path) or _has_any(_GOOGLE_WAYS, variables)


def _for_azure(address: Address, entry: Any, variables: Variables) -> tuple[dict[str, str], bool]:
    names = {"account_str": "ACCOUNT", "account_key": "KEY", "auth_type": "AUTH_TYPE", "client_id": "CLIENT_ID"}
    entry = entry or {field: variables.get(f"AZURE_STORAGE_{name}", "") for field, name in names.items()}
    settings = {"account_name": entry.get("account_str") or address.account}
    if entry.get("auth_type", "").lower() in ("managed_identity", "default"):
        return settings | {"client_id": entry.get("client_id", "")}, True
    key = entry.get("account_key", "")
    return settings | {"account_key": key}, bool(key) or _has_any(_AZURE_WAYS, variables)


def _entry_for(address: Address, variables: Variables) -> Any:
    """From Triton's credential file: the entry with the longest name that the address begins with."""
    if not (path := variables.get(CREDENTIAL_FILE_VARIABLE)):
        return None
    blamed = f"{CREDENTIAL_FILE_VARIABLE} names {quoted(path)}"
    try:
        stored = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise SetupError(f"{blamed}, which cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise SetupError(f"{blamed}, which is not JSON: {error}") from None
    entries = stored.get(address.scheme, {}) if isinstance(stored, dict) else None
    if not isinstance(entries, dict) or not all(_is_entry(each, address.scheme) for each in entries.values()):
        shape = "the path of a key file" if address.scheme == "gs" else "an object of strings"
        raise SetupError(f'{blamed}; expected its "{address.scheme}" to map each address to {shape}')
    matching = [prefix for prefix in entries if f"{address.text}/".startswith(prefix)]
    if not matching:
        raise SetupError(f'{blamed}, which has nothing for {address.text}; add it, or "", under "{address.scheme}"')
    return entries[max(matching, key=len)]


def _is_entry(entry: object, scheme: str) -> bool:
    if scheme == "gs":
        return isinstance(entry, str)
    return isinstance(entry, dict) and all(isinstance(value, str) for value in entry.values())


def _aws_profile(name: str, variables: Variables) -> dict[str, str]:
    """What `aws configure` has written."""
    found: dict[str, str] = {}
    for variable, default in (("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")):
        path = variables.get(variable) or _home(variables) / ".aws" / default
        parser = configparser.ConfigParser(interpolation=None, strict=False)
        try:
            parser.read(path, encoding="utf-8-sig")
        except (configparser.Error, ValueError):  # their messages quote the line, which may hold a key
            raise SetupError(f"{path} is not an AWS profile file; write it again with `aws configure`") from None
        for section in filter(parser.has_section, (name, f"profile {name}")):
            found |= parser[section]
    return found


def _has_any(ways: tuple[tuple[str, ...], ...], variables: Variables) -> bool:
    return any(all(map(variables.get, way)) for way in ways)


def _home(variables: Variables) -> Path:
    return Path(variables.get("HOME") or Path.home())
