"""What every source of models promises."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

SETTLE_S = 0.25  # how long a folder's files must rest before they are taken as whole

CopyOf = Callable[
    [str, int], Path | None
]  # given a model and a version's stamp, the copy that this worker runs it from


@dataclass(frozen=True, eq=False)
class Checkout:
    """A model's folder on this host. It stays for as long as something refers to this object."""

    folder: Path
    made_by_model: Collection[Path] = ()  # its logs and caches, which do not make it another model
    changed_at: float = 0  # when it was pushed or uploaded, if its source knows


class Files(Protocol):
    async def fetch(self, versions: Collection[int] | None = None) -> Checkout:
        """The model, whole and verified. With `versions`, the others' folders may be empty."""


class ModelArtifact(Files, Protocol):
    """One model, as a source has it now. `outline` and `fetch` raise `LoadError`."""

    @property
    def name(self) -> str: ...

    @property
    def where(self) -> str:
        """For messages, so without secrets."""

    @property
    def from_fleet(self) -> bool:
        """It was pushed, or another worker shares it. Its changes are followed in every model-control mode."""

    @property
    def stalled(self) -> bool:
        """Its files last failed to arrive, so trying again may help."""

    @property
    def asked_stamp(self) -> int:
        """While this is the same and not 0, versions that are loaded stay as they are, though their files change."""

    async def size(self) -> int:
        """In bytes."""

    async def stamp(self, version: int | None = None) -> int:
        """A number that changes when the files do. With `version`, the other versions' files do not count."""

    async def outline(self) -> Checkout:
        """Enough for `read_model` and `labels_of`, at little cost: other files may be there in name only."""


class Source(Protocol):
    @property
    def where(self) -> str: ...

    @property
    def remote(self) -> bool:
        """A scan is slow, and costs money."""

    async def scan(self) -> Mapping[str, ModelArtifact]:
        """What it has now, by name. Raises `SetupError` if it cannot be read."""
