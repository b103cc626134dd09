"""A pretended GPU. With FOLDER on its import path, a process finds `cupy` and `tensorrt` here.

test_fake_cuda.py holds each public name of those two to the real libraries. The fakes are strict where the
real ones would silently go wrong: work on a stream happens only when it is waited for, fresh memory holds rubbish, and
an address outside every allocation loses the device.
"""

from pathlib import Path

FOLDER = Path(__file__).with_name("site")
RUNTIMES = Path(__file__).with_name(
    "runtimes"
)  # on the path too, it makes the real PyTorch and ONNX Runtime play along
