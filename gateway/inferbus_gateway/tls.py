"""TLS for a port, with files that are read again when they are renewed."""

import logging
import os
import ssl
from dataclasses import dataclass

from inferbus.system.errors import SetupError

log = logging.getLogger(__name__)

_CIPHERS = "ECDHE+AESGCM:ECDHE+CHACHA20"  # of TLS 1.2; HTTP/2 forbids the rest
_ALPN = {"http": "http/1.1", "grpc": "h2"}


@dataclass(frozen=True)
class TlsFiles:
    certificate: str
    key: str
    authorities: str  # if given, every client must show a certificate that one of them signed


class Tls:
    def __init__(self, protocol: str, files: TlsFiles) -> None:
        self._protocol = protocol
        self._files = files
        self._state = self._files_state()
        self.context = self._current = self._load()
        self.context.sni_callback = self._use_current

    def renew(self) -> None:
        """Connections that are open keep what they began with."""
        if (state := self._files_state()) != self._state:
            self._state = state
            try:
                self._current = self._load()
            except SetupError as error:
                log.warning("%s; using the last files that could be read", error)

    def _use_current(self, connection: ssl.SSLSocket | ssl.SSLObject, _name: str | None, _: object) -> None:
        if connection.context is not self._current:
            connection.context = self._current

    def _files_state(self) -> object:
        try:
            found = [os.stat(path) for path in vars(self._files).values() if path]
        except OSError:
            return None
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]

    def _load(self) -> ssl.SSLContext:
        files, flag = self._files, f"--{self._protocol}"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.set_ciphers(_CIPHERS)
        context.set_alpn_protocols([_ALPN[self._protocol]])
        what = f"{flag}-server-cert {files.certificate} with {flag}-server-key {files.key}"
        try:
            context.load_cert_chain(files.certificate, files.key, password="")  # or OpenSSL would prompt for one
            if files.authorities:
                what = f"{flag}-root-cert {files.authorities}"
                context.load_verify_locations(files.authorities)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            cause = "the key is not the certificate's" if "MISMATCH" in str(error) else "expected PEM, with no password"
            raise SetupError(f"cannot use {what}: {cause}") from None
        except OSError as error:
            raise SetupError(f"cannot use {what}: {error.strerror}") from None
        return context
