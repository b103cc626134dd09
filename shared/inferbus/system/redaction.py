"""Takes credentials out of text that is about to be logged. Every pattern runs in linear time."""

import re

from inferbus.system import credentials

HIDDEN = "***"

_NAMES = "password|passwd|secret|secret_?access_?key|account_?key|access_?token|session_?token|api[_-]?key"
_QUERY_NAMES = "token|key|sig|signature|x-amz-(?:signature|credential|security-token)|x-goog-(?:signature|credential)"
# In each, the first group is kept and the rest of the match is hidden.
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(://)[^\s/]{1,4096}(?=@)",  # a NATS token takes the user's place, so that goes too
        r"(://[^\s/:@]{0,256}+:)(?!\d{1,5}/)[^\s:@]{1,256}+(?=@)",  # a password with a slash in it
        r"(\bbearer[ \t]{1,8})(?=[\w.~+/=-]{16}|[a-z]{0,16}\d)[\w.~+/=-]+",
        r"(\bauthorization['\"]?[:=,] ?(?:b?['\"])?+(?:(?:basic|bearer) )?+)[^\s'\"]+",
        r"(ibk\d_)[0-9a-f]{8,}",  # an API key, or most of one
        r"()(?<![\w-])eyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*",  # a JWT
        r"(restricted[_-](?:api|protocol)[= ][^\s=]{1,256}=)\S+",
        rf"((?:{_NAMES})['\"]?(?:=|: ?(?=b?['\"]))(?:b?['\"])?+)[^\s'\"&;]+",
        rf"([?&](?:{_QUERY_NAMES})=)[^\s'\"&]+",
    )
]


def redacted(text: str) -> str:
    for secret in credentials.known():
        if len(secret) >= credentials.DISTINCT_CHARS:
            text = text.replace(secret, HIDDEN)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{HIDDEN}", text)
    return text
