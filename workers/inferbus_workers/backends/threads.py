"""How many threads a runtime gets for the operators of all of a model's instances."""

from collections.abc import Container

FEW_CORES = 4  # up to here, sleeping threads that outnumber the cores cost less than an idle core


def is_onnx_tuned(parameters: Container[str]) -> bool:
    return "intra_op_thread_count" in parameters or "session.intra_op.allow_spinning" in parameters


def fitting_pool(cores: int, callers: int) -> int:
    """Each caller adds its own thread to the pool, and together they fill the cores."""
    return max(1, cores - callers + 1)


def default_pool(cores: int, callers: int) -> int:
    """Two instances are some backends' default, which on two cores would leave a lone batch with one thread."""
    return cores if cores <= min(callers, FEW_CORES) else fitting_pool(cores, callers)
