"""Turns the parameters of Triton's OpenVINO backend into the runtime's properties."""

from inferbus.errors import LoadError, quoted
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.ignored import warn_of_ignored

_IGNORED = {
    "COMPILATION_NUM_THREADS": "OpenVINO's CPU device has no such setting",
    "CPU_BIND_THREAD": "threads are never pinned",
    "CPU_THREADS_NUM": "it is now INFERENCE_NUM_THREADS",
    "CPU_THROUGHPUT_STREAMS": "it is now NUM_STREAMS",
    "ENFORCE_BF16": "it is now HINT_BF16",
}
_HINTS = ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT")


def compile_properties(spec: ModelSpec) -> dict[str, object]:
    warn_of_ignored(spec, _IGNORED)
    if (device := spec.parameter("TARGET_DEVICE") or "CPU").upper() not in ("CPU", "AUTO"):
        raise LoadError(
            f"parameter TARGET_DEVICE in config.pbtxt is {quoted(device)}, "
            "but this release runs models on the CPU; remove it"
        )
    threads = spec.whole_parameter("INFERENCE_NUM_THREADS", 0) or spec.cores
    properties: dict[str, object] = {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # every model's process would pin itself to the same cores
        # Left alone, the runtime drops to bfloat16 on some CPUs, and answers would differ between workers.
        "INFERENCE_PRECISION_HINT": "bf16" if is_yes(spec, "HINT_BF16") else "f32",
    }
    if hint := (spec.parameter("PERFORMANCE_HINT") or "").upper():
        if hint not in _HINTS:
            raise LoadError(f"parameter PERFORMANCE_HINT in config.pbtxt is {quoted(hint)}; expected one of {_HINTS}")
        properties["PERFORMANCE_HINT"] = hint.removeprefix("CUMULATIVE_")  # the same thing, on one device
    if (spec.parameter("NUM_STREAMS") or "").upper() in ("AUTO", "NUMA"):
        properties["NUM_STREAMS"] = str(spec.parameter("NUM_STREAMS")).upper()
    elif streams := spec.whole_parameter("NUM_STREAMS", 0 if hint else min(spec.lanes, threads)):
        properties["NUM_STREAMS"] = str(streams)
    return properties


def is_yes(spec: ModelSpec, key: str) -> bool:
    text = (spec.parameter(key) or "no").lower()
    return text == "yes" if text in ("yes", "no") else spec.switch_parameter(key, False)
