"""How a model reports failure."""

from inferbus.system.errors import Code


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN = Code.UNKNOWN
    INTERNAL = Code.INTERNAL
    NOT_FOUND = Code.NOT_FOUND
    INVALID_ARG = Code.INVALID_ARGUMENT
    UNAVAILABLE = Code.UNAVAILABLE
    UNSUPPORTED = Code.UNIMPLEMENTED
    ALREADY_EXISTS = Code.ALREADY_EXISTS
    CANCELLED = Code.CANCELLED

    def __init__(self, message: object, code: Code = Code.INTERNAL) -> None:
        self._message = str(message)
        self._code = Code(code)

    def message(self) -> str:
        return self._message

    def code(self) -> Code:
        return self._code
