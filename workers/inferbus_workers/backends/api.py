"""All that a backend plug-in may import from us. The other modules of this package change without notice."""

from inferbus.system.errors import Code, InferError, LoadError
from inferbus_workers.backends.base import Backend, Item, ModelSpec
from inferbus_workers.backends.joining import Joiner

__all__ = ["Backend", "Code", "InferError", "Item", "Joiner", "LoadError", "ModelSpec"]
