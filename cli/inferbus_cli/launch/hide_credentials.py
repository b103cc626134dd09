"""Takes a server's credentials out of /proc, where its models, which run as the same user, could read them."""

import contextlib
import ctypes
import os
from pathlib import Path

from inferbus.system import credentials
from inferbus.system.cluster_file import read_cluster_file
from inferbus_cli.settings.server import Common

_PR_SET_DUMPABLE = 4
_ARGUMENTS_FIELD = 45  # of /proc/PID/stat, counted after the name: where arguments, then variables, start and end


def hide_credentials(settings: Common) -> None:
    credentials.remember_settings(settings.model_dump(mode="json"))
    credentials.remember_variables(os.environ)
    if not credentials.known():
        return
    with contextlib.suppress(OSError, ValueError):  # a sandbox's /proc may not have the addresses
        _overwrite_in_start_up_strings()
    # Under `up` the same user can read the passwords in a file, so shutting out debuggers would gain nothing.
    if not settings.allow_debuggers and read_cluster_file() is None:
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, *[ctypes.c_ulong(0)] * 4)


def _overwrite_in_start_up_strings() -> None:
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    arguments_start, arguments_end, variables_start, variables_end = map(int, fields[_ARGUMENTS_FIELD:][:4])
    for name, value in os.environb.items():
        if name and b"=" not in name:
            os.putenv(name, value)  # libc then keeps a copy of its own, which native code and children still get
    for start, end in ((arguments_start, arguments_end), (variables_start, variables_end)):
        if start and end > start:
            strings = ctypes.string_at(start, end - start).split(b"\0")
            ctypes.memmove(start, b"\0".join(map(_starred, strings)), end - start)


def _starred(string: bytes) -> bytes:
    """The length stays the same. A short password is only looked for where a password stands."""
    for secret in map(os.fsencode, credentials.known()):
        is_distinct = len(secret) >= credentials.DISTINCT_CHARS
        for before, after in [(b"", b"")] if is_distinct else [(b":", b"@"), (b"/", b"@"), (b"=", b'"'), (b"=", b"\0")]:
            string = (string + b"\0").replace(before + secret + after, before + b"*" * len(secret) + after)[:-1]
    return string
