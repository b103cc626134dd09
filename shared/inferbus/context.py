"""The caller's context: what every call takes over from the request that led to it."""

from inferbus.messages import TENANT, Parameters


def tenant_in(parameters: Parameters | None) -> str:
    """Empty where there are no keys."""
    return str(parameters.get(TENANT, "")) if parameters else ""
