"""What a host offers, and a model asks for."""


def read_labels(text: str) -> dict[str, str]:
    """Letter case does not count."""
    pairs = [entry.lower().partition("=") for entry in text.split(",") if entry.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ValueError("expected labels such as gpu=a100,zone=west")
    return {key.strip(): value.strip() for key, _, value in pairs}
