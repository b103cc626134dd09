import pytest

from inferbus.protocol.protos import model_config_pb2
from inferbus.system.errors import LoadError
from inferbus_workers.backends.catalog import BACKENDS, UnknownBackendError, fill_backend


def filled(folder, file=None, **fields):
    if file:
        (folder / file).touch()
    fill_backend(config := model_config_pb2.ModelConfig(**fields), folder)
    return config.backend, config.platform, config.default_model_filename


ONNX = ("onnxruntime", "onnxruntime_onnx", "model.onnx")
GRAPHDEF = ("tensorflow", "tensorflow_graphdef", "model.graphdef")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"backend": "onnx"}, ONNX),
        ({"backend": "ONNXRuntime"}, ONNX),
        ({"backend": "onnx-runtime"}, ONNX),
        ({"platform": "onnx"}, ONNX),
        ({"platform": "python"}, ("python", "", "model.py")),
        ({"platform": "PyTorch"}, ("pytorch", "pytorch_libtorch", "model.pt")),
        ({"platform": "TensorFlow_GraphDef"}, GRAPHDEF),
        ({"backend": "tensorflow_graphdef"}, GRAPHDEF),
        ({"backend": "tensorflow", "file": "model.graphdef"}, GRAPHDEF),
        ({"platform": "tensorflow_saved_model"}, ("tensorflow", "tensorflow_savedmodel", "model.savedmodel")),
        ({"file": "model.xml"}, ("openvino", "", "model.xml")),
        ({"default_model_filename": "net.XML"}, ("openvino", "", "net.XML")),
        ({"backend": "python", "platform": "mine"}, ("python", "mine", "model.py")),
        ({"platform": "Ensemble"}, ("", "ensemble", "")),
    ],
)
def test_a_backend_is_found_from_any_clear_spelling_or_file(tmp_path, fields, expected):
    assert filled(tmp_path, **fields) == expected


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"backend": "fil"}, "onnxmltools"),
        ({"backend": "DALI"}, "nvidia.dali"),
        ({"backend": "vllm"}, "vLLM's own server"),
        ({"backend": "tensorrt_llm"}, "trtllm-serve"),
        ({"backend": "fastertransformer"}, "original checkpoint"),
        ({"backend": "hugectr"}, "hugectr2onnx"),
        ({"backend": "mmdeploy"}, "plug-in"),
        ({"platform": "caffe2_netdef"}, "plug-in"),
        ({"file": "model.dali"}, "'model.dali' needs the dali backend"),
        ({"default_model_filename": "xgboost.json"}, "needs the fil backend"),
        ({"backend": "hugectrr"}, "looks like hugectr"),
        ({"backend": "pytroch"}, 'did you mean backend: "pytorch"?'),
        ({"platform": "onnxruntime_onx"}, 'did you mean platform: "onnxruntime_onnx"?'),
    ],
)
def test_a_backend_that_we_lack_names_the_way_forward(tmp_path, fields, words):
    with pytest.raises(UnknownBackendError, match="is not available") as refusal:
        filled(tmp_path, **fields)
    assert words in str(refusal.value)


def test_a_folder_without_a_known_file_lists_those_expected(tmp_path):
    with pytest.raises(LoadError, match=r"holds \['weights.bin'\]; expected one of .*model.savedmodel"):
        filled(tmp_path, "weights.bin")


def test_the_backends_read_like_a_dictionary():
    assert (BACKENDS["openvino"].extra, BACKENDS.get("fil"), "fil" in BACKENDS) == ("openvino", None, False)
