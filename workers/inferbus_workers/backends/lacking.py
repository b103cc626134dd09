"""The backends of Triton that we lack, and what the owner of such a model can do."""

from typing import NamedTuple

from inferbus_workers.backends.plugins import GROUP


class Lacking(NamedTuple):
    way_forward: str
    files: tuple[str, ...] = ()  # those that give the backend away when a config names none


_AS_ONNX = 'serve that with backend: "onnxruntime"'
_IN_PYTHON = 'in a Python model (backend: "python")'

ANY_OTHER = f"export the model to ONNX, wrap it {_IN_PYTHON}, or write or install a plug-in (entry point group {GROUP})"

LACKING = {
    "fil": Lacking(
        f"convert the forest to ONNX with onnxmltools or skl2onnx and {_AS_ONNX}, "
        f"or load it with XGBoost, LightGBM or Treelite {_IN_PYTHON}",
        ("xgboost.json", "xgboost.ubj", "xgboost.model", "checkpoint.tl"),
    ),
    "dali": Lacking(
        f"run the pipeline with nvidia.dali, or redo its steps with NumPy or Pillow, {_IN_PYTHON}", ("model.dali",)
    ),
    "vllm": Lacking(f"run vLLM's own server, or call the vllm package {_IN_PYTHON}"),
    "tensorrtllm": Lacking(f"run the engine with trtllm-serve, or load the original checkpoint {_IN_PYTHON}"),
    "fastertransformer": Lacking(f"export the original checkpoint to ONNX and {_AS_ONNX}, or load it {_IN_PYTHON}"),
    "hugectr": Lacking(f"convert the model with hugectr2onnx, and {_AS_ONNX}"),
}
