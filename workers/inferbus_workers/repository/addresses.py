"""The URLs of repositories, written as Triton takes them."""

import re
from typing import NamedTuple

from inferbus.system.errors import SetupError, quoted

_NAME = r"[A-Za-z0-9$][A-Za-z0-9._-]*"
_PATH = rf"(?P<bucket>{_NAME})(?:/(?P<path>.*))?"
_HOST = r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\])"
_FORMS = {
    "s3": rf"(?:(?P<endpoint>https?://{_HOST}(?::\d{{1,5}})?|{_HOST}:\d{{1,5}})/+)?{_PATH}",
    "gs": _PATH,
    "as": rf"(?P<account>[A-Za-z0-9-]+)(?:\.blob\.core\.windows\.net)?/+{_PATH}",
}
_EXAMPLES = "s3://BUCKET/PATH, s3://[https://]HOST:PORT/BUCKET/PATH, gs://BUCKET/PATH or as://ACCOUNT/CONTAINER/PATH"


class Address(NamedTuple):
    text: str
    scheme: str
    bucket: str
    path: str  # no slash at either end
    endpoint: str = ""  # of a private S3
    account: str = ""  # in Azure


def scheme_of(repository: str) -> str:
    """Empty for a folder."""
    match = re.match(r"([A-Za-z][A-Za-z0-9+]*)://", repository)
    return match[1].lower() if match else ""


def is_bucket(repository: str) -> bool:
    return scheme_of(repository) in _FORMS


def unknown_address(text: str) -> SetupError:
    shown = f"{scheme_of(text)}://{text.partition('://')[2].rpartition('@')[2]}"
    return SetupError(f"--model-repository is {quoted(shown)}; expected a folder, {_EXAMPLES}")


def read_address(text: str) -> Address:
    scheme, rest = scheme_of(text), text.partition("://")[2]
    if not (match := re.fullmatch(_FORMS.get(scheme, "(?!)"), rest)):
        raise unknown_address(text)
    fields = match.groupdict("")
    endpoint = fields.get("endpoint", "")
    endpoint = f"http://{endpoint}" if endpoint and "://" not in endpoint else endpoint
    path = "/".join(filter(None, fields["path"].split("/")))
    return Address(
        f"{scheme}://{rest}".rstrip("/"), scheme, fields["bucket"], path, endpoint, fields.get("account", "")
    )
