"""Which of a machine's GPUs a worker takes."""

import logging
from collections.abc import Mapping, Sequence

from inferbus.system.errors import SetupError, quoted
from inferbus_workers.devices import nvml
from inferbus_workers.devices.nvml import Gpu, NoGpus

log = logging.getLogger(__name__)

VISIBLE = "CUDA_VISIBLE_DEVICES"


def choose_gpus(flag: str, environment: Mapping[str, str]) -> list[Gpu]:
    """Follow --gpus, among those that CUDA_VISIBLE_DEVICES leaves. Raises `NoGpus`, or `SetupError` if it must stop."""
    flag = flag.strip()
    if flag.lower() == "none":
        raise NoGpus("it was started with --gpus=none")
    optional = flag.lower() == "auto"
    if optional and not nvml.has_driver():
        raise NoGpus("this machine has no NVIDIA driver")
    try:
        visible = _visible(nvml.find_gpus(), environment.get(VISIBLE))
    except NoGpus as error:
        if optional:
            log.warning("no GPU is used: %s", error)
            raise
        raise SetupError(f"--gpus is {quoted(flag)}, but there is no GPU: {error}") from None
    if optional or flag.lower() == "all":
        return visible
    chosen = [_named(word, visible) for word in flag.split(",")]
    if None in chosen or len(set(chosen)) < len(chosen):
        known = ", ".join(f"{index} ({gpu.name}, {gpu.uuid})" for index, gpu in enumerate(visible))
        raise SetupError(
            f"--gpus is {quoted(flag)}; expected auto, all, none, or different numbers or UUIDs from: {known}"
        )
    return [gpu for gpu in chosen if gpu]


def _visible(gpus: list[Gpu], listed: str | None) -> list[Gpu]:
    if listed is None:
        return gpus
    visible: list[Gpu] = []
    for word in listed.split(","):
        if (gpu := _named(word, gpus)) is None or gpu in visible:  # CUDA too reads only up to the first bad entry
            break
        visible.append(gpu)
    if not visible:
        raise NoGpus(f"{VISIBLE} is {quoted(listed)}, which names none of this machine's {len(gpus)}")
    return visible


def _named(word: str, gpus: Sequence[Gpu]) -> Gpu | None:
    """By its number, or by the start of its UUID."""
    word = word.strip().lower()
    numbered = [gpu for index, gpu in enumerate(gpus) if word == str(index)]
    matching = numbered or [gpu for gpu in gpus if len(word) > len("GPU-") and gpu.uuid.lower().startswith(word)]
    return matching[0] if len(matching) == 1 else None
