"""The credentials that this process was given, so that they can be kept from logs and from models."""

import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from urllib.parse import unquote

DISTINCT_CHARS = 12  # a shorter password may well be an ordinary word, which cannot be hidden wherever it stands

# What opens a bucket, or says where the key lies, to the clouds' own libraries and to Triton. By an address's scheme.
_CLOUD_VARIABLES = {
    "s3": """AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_*TOKEN* AWS_CONTAINER_* AWS_ROLE_* AWS_*PROFILE AWS_CONFIG_FILE
        AWS_SHARED_CREDENTIALS_FILE AWS_SSE_CUSTOMER_KEY*""",
    "as": """AZURE_*KEY AZURE_*SECRET AZURE_*TOKEN* AZURE_*PASSWORD AZURE_*CONNECTION_STRING
        AZURE_CLIENT_CERTIFICATE_PATH""",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS GOOGLE_SERVICE_ACCOUNT* GOOGLE_BEARER_TOKEN SERVICE_ACCOUNT",
}
_FOR_EVERY_CLOUD = "TRITON_CLOUD_CREDENTIAL_PATH"
CLOUDS = frozenset(_CLOUD_VARIABLES)
_OTHER_SERVICES = ("AZURE_OPENAI_",)
_SECRET_NAME = re.compile(r"(?:PASS(?:WORD|WD)?|SECRET|TOKEN|KEY|AUTH|CONNECTION_STRING)$", re.IGNORECASE)
_SECRET_SETTING = re.compile(r"(?:PASSWORD|SECRET|TOKEN|API_KEY)$", re.IGNORECASE)  # any other key is a file's path
_USERINFO = re.compile(r"://([^\s/]+)@")

_known: set[str] = set()
_of_clouds: dict[str, set[str]] = {cloud: set() for cloud in CLOUDS}


def remember(secret: str) -> None:
    if secret:
        _known.update((secret, unquote(secret)))


def remember_settings(settings: Mapping[str, object]) -> None:
    """Passwords stand in URLs, in settings that are named for them, and in NAME=VALUE entries."""
    for name, value in settings.items():
        for text in value if isinstance(value, list) else [value]:
            for secret in _secrets_in(name, text) if isinstance(text, str) else ():
                remember(secret)


def remember_variables(variables: Mapping[str, str]) -> None:
    for name, value in variables.items():
        if name.startswith(("INFERBUS_", "TRITONCACHE_")):
            remember_settings({name: value})
        elif value and _SECRET_NAME.search(name):
            for cloud in clouds_of(name):
                _of_clouds[cloud].update((value, unquote(value)))


def known() -> list[str]:
    """Longest first, since one may contain another."""
    return sorted(_known.union(*_of_clouds.values()), key=len, reverse=True)


def clouds_of(variable: str) -> set[str]:
    """Those whose buckets it may open."""
    if (name := variable.upper()).startswith(_OTHER_SERVICES):
        return set()
    return {
        cloud
        for cloud, patterns in _CLOUD_VARIABLES.items()
        if any(fnmatchcase(name, each) for each in (*patterns.split(), _FOR_EVERY_CLOUD))
    }


def is_held_by(variable: str, value: str, clouds: Collection[str]) -> bool:
    """Such as by the REDIS_PASSWORD that a deployment made its --redis from. Only the keys of `clouds` count."""
    return any(
        secret in value
        if len(secret) >= DISTINCT_CHARS
        else f":{secret}@" in value or f"/{secret}@" in value or (secret == value and _SECRET_NAME.search(variable))
        for secret in _known.union(*(_of_clouds[cloud] for cloud in clouds))
    )


def _secrets_in(name: str, text: str) -> Iterator[str]:
    for userinfo in _USERINFO.findall(text):
        user, colon, password = userinfo.partition(":")
        yield password if colon else user
    key, equals, value = text.partition("=")
    if equals and (_SECRET_NAME.search(key) or "restricted" in name):
        yield value
    elif _SECRET_SETTING.search(name):
        yield text
