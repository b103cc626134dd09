"""Servers' addresses. A broker's URL holds its credentials and TLS files, so one string says all about connecting."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import SplitResult, quote, urlencode, urlsplit

from inferbus.system import credentials
from inferbus.system.errors import SetupError, quoted

# From the last word of a setting, such as nats_ca_file, to the URL's option. Those for Redis are redis-py's own.
NATS_FILES = {"ca": "ca", "cert": "cert", "key": "key", "creds": "creds", "nkey": "nkey"}
REDIS_FILES = {"ca": "ssl_ca_certs", "cert": "ssl_certfile", "key": "ssl_keyfile"}


def nats_urls(urls: str, settings: Mapping[str, str]) -> str:
    """`settings` has names such as nats_ca_file. Each applies to every URL."""
    options = _options("nats", NATS_FILES, settings)
    password = _password("nats", settings)
    whole = (url.strip() if "://" in url else f"nats://{url.strip()}" for url in urls.split(","))
    return ",".join(_completed(url, options, password, lone_secret=True) for url in whole)


def redis_url(url: str, settings: Mapping[str, str]) -> str:
    options = _options("redis", REDIS_FILES, settings)
    if options and url.lower().startswith("redis://"):
        url = f"rediss{url[len('redis') :]}"
    return _completed(url, options, _password("redis", settings), lone_secret=False)


def tls_context(ca: str, cert: str, key: str) -> ssl.SSLContext:
    """Without `ca` it trusts the system's authorities. Without `key`, the certificate's file holds the key too."""
    if key and not cert:
        raise SetupError(f"the key {quoted(key)} needs its certificate; give the certificate's file too")
    try:
        context = ssl.create_default_context(cafile=ca or None)
    except OSError as error:
        raise SetupError(f"cannot read {quoted(ca)} as PEM certificates: {error.strerror}") from None
    try:
        if cert:
            context.load_cert_chain(cert, key or None, password="")  # or OpenSSL would ask at the terminal
    except OSError as error:
        raise SetupError(
            f"cannot use {quoted(cert)} with {quoted(key or cert)} ({error.strerror});"
            " expected a PEM certificate and its own key, with no passphrase"
        ) from None
    return context


def _options(broker: str, names: Mapping[str, str], settings: Mapping[str, str]) -> dict[str, str]:
    files = {word: settings.get(f"{broker}_{word}_file", "") for word in names}
    if files["ca"] or files["cert"] or files["key"]:
        tls_context(files["ca"], files["cert"], files["key"])  # fail now, and not at each attempt to connect
    return {names[word]: os.path.abspath(path) for word, path in files.items() if path}


def _password(broker: str, settings: Mapping[str, str]) -> str:
    if not (path := settings.get(f"{broker}_password_file")):
        return ""
    try:
        password = Path(path).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise SetupError(f"cannot read the password file {quoted(path)}: {reason}") from None
    if not password:
        raise SetupError(f"the password file {quoted(path)} is empty")
    credentials.remember(password)
    return password


def _completed(url: str, options: Mapping[str, str], password: str, lone_secret: bool) -> str:
    """With `lone_secret`, a password that has no user is written as NATS writes a token."""
    if not (options or password):
        return url
    parts = split_url(url)
    place = parts.netloc
    if password:
        user = f"{parts.username or ''}:" if parts.username or not lone_secret else ""
        place = f"{user}{quote(password, safe='')}@{place.rpartition('@')[2]}"
    query = "&".join(filter(None, [urlencode(options), parts.query]))
    return f"{parts.scheme}://{place}{parts.path}{'?' if query else ''}{query}"


def split_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # its message may quote a part of the password
        raise SetupError(
            "a broker's URL is not like SCHEME://USER:PASSWORD@HOST:PORT;"
            " write any / ? # , or @ in a password as %2F %3F %23 %2C or %40"
        ) from None
    return parts


def without_credentials(url: str) -> str:
    return url.rpartition("@")[2].rpartition("://")[2].partition("?")[0]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
