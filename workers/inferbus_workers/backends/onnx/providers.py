"""Turns Triton's settings for ONNX Runtime on a GPU into its execution providers."""

from inferbus.config.parameters import SWITCHES, one_of, read_parameter
from inferbus.system.errors import LoadError, quoted
from inferbus_workers.backends.base import ModelSpec
from inferbus_workers.backends.ignored import warn

CUDA, TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
PARAMETERS = ("gpu_mem_limit", "do_copy_in_default_stream", "arena_extend_strategy", "cudnn_conv_algo_search")

Options = dict[str, str]

_NUMBERED = {
    "arena_extend_strategy": {"0": "kNextPowerOfTwo", "1": "kSameAsRequested"},
    "cudnn_conv_algo_search": {"0": "EXHAUSTIVE", "1": "HEURISTIC", "2": "DEFAULT"},
}
_PRECISIONS: dict[str, Options] = {"FP32": {}} | {
    name: {f"trt_{name.lower()}_enable": "True"} for name in ("FP16", "BF16", "INT8")
}
_RENAMED = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}
_SWITCH_ENDINGS = ("_enable", "_fallback", "_subgraphs", "_engine_build", "_build_log", "_context_model")
_OTHER_SWITCHES = ("trt_int8_use_native_calibration_table", "trt_force_timing_cache", "trt_engine_hw_compatible")


def read_providers(spec: ModelSpec) -> dict[str, Options]:
    """In order of preference. CUDA comes last, for the nodes that TensorRT cannot take."""
    providers: dict[str, Options] = {}
    cuda: Options = {}
    for accelerator in (
        spec.config["optimization"].get("execution_accelerators", {}).get("gpu_execution_accelerator", ())
    ):
        given = {key: value.strip() for key, value in accelerator["parameters"].items() if value.strip()}
        if (name := accelerator["name"].lower()) == "tensorrt":
            providers[TENSORRT] = _tensorrt_options(spec, given)
        elif name == "cuda":
            cuda |= {key: _as_digit(value) for key, value in given.items()}
        else:
            raise LoadError(
                f"gpu_execution_accelerator {quoted(accelerator['name'])} is not known; use tensorrt or cuda"
            )
    providers[CUDA] = cuda | _cuda_parameters(spec)
    return {name: options | {"device_id": str(spec.gpu)} for name, options in providers.items()}


def _cuda_parameters(spec: ModelSpec) -> Options:
    options = {}
    if spec.parameter("gpu_mem_limit") is not None:
        options["gpu_mem_limit"] = str(spec.whole_parameter("gpu_mem_limit", 0))
    if spec.parameter("do_copy_in_default_stream") is not None:
        options["do_copy_in_default_stream"] = str(int(spec.switch_parameter("do_copy_in_default_stream", True)))
    for key, names in _NUMBERED.items():
        if name := read_parameter(spec.config, key, "", one_of(names), f"one of {names}"):
            options[key] = name
    return options


def _tensorrt_options(spec: ModelSpec, given: Options) -> Options:
    options: Options = {}
    for written, value in given.items():
        key = _RENAMED.get(written, written)
        if key == "precision_mode":
            if value.upper() not in _PRECISIONS:
                raise LoadError(f"precision_mode is {quoted(value)}; expected one of {', '.join(_PRECISIONS)}")
            options |= _PRECISIONS[value.upper()]
        elif key == "trt_cuda_graph_enable":
            warn(spec, f"{key} has no effect; that provider would replay one graph for batches of every shape")
        elif not key.startswith("trt_"):
            known = ", ".join(("precision_mode", *_RENAMED, "trt_*"))
            raise LoadError(f"the tensorrt accelerator has no parameter {quoted(key)}; it takes {known}")
        elif key.endswith(_SWITCH_ENDINGS) or key in _OTHER_SWITCHES:  # the provider's Python interface takes no digits
            if value.lower() not in SWITCHES:
                raise LoadError(f"{written} of the tensorrt accelerator is {quoted(value)}; expected true or false")
            options[key] = str(SWITCHES[value.lower()])
        else:
            options[key] = value
    return options


def _as_digit(value: str) -> str:
    return str(int(SWITCHES[value.lower()])) if value.lower() in SWITCHES else value
