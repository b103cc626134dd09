import enum
import sys


class _Enum(enum.Enum):
    def __int__(self):
        return self.value


DataType = _Enum("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64", start=0)
TensorIOMode = _Enum("TensorIOMode", "NONE INPUT OUTPUT", start=0)
TensorLocation = _Enum("TensorLocation", "DEVICE HOST", start=0)
TensorFormat = _Enum("TensorFormat", "LINEAR CHW2", start=0)
MemoryPoolType = _Enum("MemoryPoolType", "WORKSPACE", start=0)
BuilderFlag = _Enum("BuilderFlag", "TF32 VERSION_COMPATIBLE")
NetworkDefinitionCreationFlag = _Enum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
ExecutionContextAllocationStrategy = _Enum(
    "ExecutionContextAllocationStrategy", "STATIC ON_PROFILE_CHANGE USER_MANAGED", start=0
)


class Dims:
    """Like the real one, this is a sequence but no tuple."""

    def __init__(self, shape):
        self._sizes = tuple(shape)

    def __len__(self):
        return len(self._sizes)

    def __getitem__(self, index):
        return self._sizes[index]


class ILogger:
    Severity = _Enum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)

    def __init__(self):
        self._initialised = True

    def log(self, severity, msg):
        raise NotImplementedError


class Logger(ILogger):
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = ILogger.Severity

    def __init__(self, min_severity=WARNING):
        super().__init__()
        self.min_severity = min_severity

    def log(self, severity, msg):
        if int(severity) <= int(self.min_severity):
            print(msg, file=sys.stderr)


def fail(logger, message, result=False):
    """TensorRT tells its logger why, and its caller only that it failed."""
    assert logger._initialised
    logger.log(ILogger.Severity.ERROR, message)
    return result
