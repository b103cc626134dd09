"""Lists and reads a repository in S3, Google Cloud Storage or Azure, through obstore."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from inferbus.system.errors import Code, InferError, SetupError, install_command
from inferbus_workers.repository.addresses import Address
from inferbus_workers.sources.credentials import settings_for

MAX_OBJECTS = 1_000_000

_CLIENT = {"allow_http": True, "connect_timeout": timedelta(seconds=5), "timeout": timedelta(seconds=120)}
_BACKOFF = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=2), "base": 2}
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=20), "backoff": _BACKOFF}
_REFUSAL = re.compile(r"\b40[1349]\b")  # Azure tells a stranger 404 or 409
_SECRET_QUERY = re.compile(r"(?i)\b(sig|signature|token)=[^&\s]+")


class Stored(NamedTuple):
    path: str  # within the repository
    size: int
    e_tag: str
    modified_s: float


class BucketClient:
    """Making one raises `SetupError`, and its calls raise `InferError`."""

    def __init__(self, address: Address, cloud_identity: bool) -> None:
        try:
            from obstore import exceptions, store
        except ImportError:
            raise SetupError(f"{address.text} needs obstore; install it with: {install_command('cloud')}") from None
        self.address = address
        self._errors = (exceptions.BaseError, OSError, ValueError)
        settings = settings_for(address, os.environ, cloud_identity)
        self._is_anonymous = "skip_signature" in settings
        kind: Any = {"s3": store.S3Store, "gs": store.GCSStore, "as": store.AzureStore}[address.scheme]
        try:
            self._store = kind(address.bucket, client_options=_CLIENT, retry_config=_RETRIES, **settings)
        except self._errors as error:
            raise SetupError(f"cannot use the credentials for {address.text}: {_cause(error)}") from None
        self._prefix = f"{address.path}/" if address.path else ""

    async def list(self, model: str = "") -> list[Stored]:
        found = []
        with self._explained():
            async for page in self._store.list(self._prefix + model or None, chunk_size=1000):
                for each in page:
                    path, modified_s = each["path"][len(self._prefix) :], each["last_modified"].timestamp()
                    found.append(Stored(path, each["size"], each["e_tag"] or "", modified_s))
                if len(found) > MAX_OBJECTS:
                    raise InferError(Code.RESOURCE_EXHAUSTED, f"it has more than {MAX_OBJECTS} objects")
        return sorted(found)

    async def read(self, stored: Stored, start: int, end: int) -> bytes:
        """Fails if the object is no longer the one that was listed."""
        options = {"range": (start, end)} | ({"if_match": stored.e_tag} if stored.e_tag else {})
        with self._explained():
            result = await self._store.get_async(self._prefix + stored.path, options=options)
            return bytes(await result.bytes_async())

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            cause = _cause(error)
            if self._is_anonymous and _REFUSAL.search(cause):
                cause += (
                    "; no credentials were found, so it was read anonymously. Set them, or pass --cloud-identity "
                    "to use this machine's or pod's own, as Triton does"
                )
            raise InferError(Code.UNAVAILABLE, cause) from None


def _cause(error: Exception) -> str:
    """obstore adds a dump of its own structures after an empty line. Times go, so that a repeat is seen as one."""
    text = " ".join(str(error).partition("\n\nDebug source")[0].split())
    return _SECRET_QUERY.sub(r"\1=...", re.sub(r" in [\d.]+.?s\b(, after .*?)? - ", ": ", text))[:600]
