"""As much of TensorRT as inferbus uses. A plan is an ONNX model and its profiles, and ONNX Runtime runs it."""

import os as _os

from tensorrt._building import (
    Builder,
    IBuilderConfig,
    IHostMemory,
    INetworkDefinition,
    IOptimizationProfile,
    ITensor,
    OnnxParser,
)
from tensorrt._running import ICudaEngine, IExecutionContext, IOutputAllocator, Runtime, init_libnvinfer_plugins
from tensorrt._types import (
    BuilderFlag,
    DataType,
    Dims,
    ExecutionContextAllocationStrategy,
    ILogger,
    Logger,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)

__version__ = _os.environ.get("FAKE_TENSORRT_VERSION", "11.4.0")
__all__ = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "Dims",
    "ExecutionContextAllocationStrategy",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "IHostMemory",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "ITensor",
    "Logger",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "Runtime",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "init_libnvinfer_plugins",
]
