"""What workers tell each other so that models can be placed, and travel between them."""

from pydantic import BaseModel


class Share(BaseModel, frozen=True):
    """A model in a worker's repository."""

    repository: str
    stamp: int
    size: int
    load: bool  # its worker loads it without an order
    asked_stamp: int = 0  # `stamp` when its files were last asked for, which a rollout does not do


class Ask(BaseModel, frozen=True):
    """That a worker put a shared model's files in the fleet's store."""

    owner: str
    model: str
    outline: bool = False
    rescan: bool = False  # look at the repository again first
    versions: tuple[int, ...] | None = None
    stamp: int = 0  # of that one version, as the outline gave it; 0 takes the files as they are


class Answer(BaseModel, frozen=True):
    manifest: str = ""  # its digest
    stamps: dict[int, int] = {}  # by version, with an outline
    problem: str = ""


class Taken(BaseModel):
    """A shared model as a bare worker knows it, which is enough for another to get it once its owner has gone."""

    share: Share
    owner: str
    host: str
    answers: list[tuple[Ask, Answer]] = []


class FleetRecord(BaseModel):
    repositories: list[str] = []  # a worker with none is "bare", and serves what the others share
    shares: dict[str, Share] | None = None  # listed only once there is a bare worker
    asks: dict[str, Ask] = {}  # by an id that is never used again
    answers: dict[str, Answer] = {}  # by the ask's id
    published: dict[str, list[str]] = {}  # by model: the manifests whose content must stay in the store
    taken: dict[str, Taken] = {}  # by model. The content of these manifests must stay too
    pushes: str = ""  # the state of the pushed models that it has acted on
    push_problems: dict[str, str] = {}  # by model


def read_labels(text: str) -> dict[str, str]:
    """What a host has, or a model asks for. Letter case does not count."""
    pairs = [entry.lower().partition("=") for entry in text.split(",") if entry.strip()]
    if not all(key.strip() and value.strip() for key, _, value in pairs):
        raise ValueError("expected labels such as gpu=a100,zone=west")
    return {key.strip(): value.strip() for key, _, value in pairs}
