"""Turns the parameters of Triton's OpenVINO backend into the runtime's properties."""

from inferbus.config.parameters import SWITCHES, ParameterError, one_of, read_parameter
from inferbus.system.errors import quoted
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.ignored import warn_of_ignored

_IGNORED = {
    "COMPILATION_NUM_THREADS": "OpenVINO's CPU device has no such setting",
    "CPU_BIND_THREAD": "threads are never pinned",
    "CPU_THREADS_NUM": "it is now INFERENCE_NUM_THREADS",
    "CPU_THROUGHPUT_STREAMS": "it is now NUM_STREAMS",
    "ENFORCE_BF16": "it is now HINT_BF16",
}
# The last means the same as the one before, on one device.
_HINTS = {"": "", "latency": "LATENCY", "throughput": "THROUGHPUT", "cumulative_throughput": "THROUGHPUT"}
_YES_OR_NO = one_of(SWITCHES | {"yes": True, "no": False, "": False})


def compile_properties(spec: ModelSpec) -> dict[str, object]:
    warn_of_ignored(spec, _IGNORED)
    if (device := spec.parameter("TARGET_DEVICE") or "CPU").upper() not in ("CPU", "AUTO"):
        raise ParameterError("TARGET_DEVICE", f"is {quoted(device)}, but OpenVINO runs only on the CPU here; remove it")
    threads = spec.whole_parameter("INFERENCE_NUM_THREADS", 0) or spec.cores
    properties: dict[str, object] = {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,  # every model's process would pin itself to the same cores
        # Left alone, the runtime drops to bfloat16 on some CPUs, and answers would differ between workers.
        "INFERENCE_PRECISION_HINT": "bf16" if is_yes(spec, "HINT_BF16") else "f32",
    }
    if hint := read_parameter(spec.config, "PERFORMANCE_HINT", "", one_of(_HINTS), "LATENCY or THROUGHPUT"):
        properties["PERFORMANCE_HINT"] = hint
    if (named := (spec.parameter("NUM_STREAMS") or "").upper()) in ("AUTO", "NUMA"):
        properties["NUM_STREAMS"] = named
    elif streams := spec.whole_parameter("NUM_STREAMS", 0 if hint else min(spec.lanes, threads)):
        properties["NUM_STREAMS"] = str(streams)
    return properties


def is_yes(spec: ModelSpec, key: str) -> bool:
    return read_parameter(spec.config, key, False, _YES_OR_NO, "yes or no")
