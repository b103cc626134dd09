"""PyArrow, which only Parquet needs."""

import os
from typing import Any

from inferbus.system.errors import SetupError, install_command


def import_arrow() -> tuple[Any, Any]:
    # Arrow's own allocator keeps what it frees, so that memory would grow with the file.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise SetupError(f"Parquet needs the 'parquet' extra; run: {install_command('parquet')}") from None
    return pyarrow, pyarrow.parquet


def plain_type(kind: Any) -> Any:
    """A type whose values Python can hold whole, and from which a cast leads back."""
    arrow, _ = import_arrow()
    if arrow.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if arrow.types.is_struct(kind):
        return arrow.struct([field.with_type(plain_type(field.type)) for field in kind])
    if arrow.types.is_list(kind) or arrow.types.is_large_list(kind):
        return arrow.list_(plain_type(kind.value_type))
    if getattr(kind, "unit", "") == "ns":
        return arrow.string() if arrow.types.is_timestamp(kind) else arrow.int64()
    return kind
