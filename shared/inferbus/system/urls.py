"""Server addresses in messages."""


def without_credentials(url: str) -> str:
    return url.rpartition("@")[2].rpartition("://")[2].partition("?")[0]


def host_and_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
