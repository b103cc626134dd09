"""Gives Y = 2X and the size of each row's request. Certain values of X fail the whole request, each in its own way."""

import os
import time

import numpy as np

import triton_python_backend_utils as pb_utils

RAISES, EXITS, UNAVAILABLE, SLOW = -1, -2, -3, -4


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request.inputs()[0].as_numpy()) for request in requests]

    def answer(self, x):
        if RAISES in x:
            raise ValueError("told to raise")
        if EXITS in x:
            os._exit(3)
        if UNAVAILABLE in x:
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("not now", pb_utils.TritonError.UNAVAILABLE))
        if SLOW in x:
            time.sleep(0.5)
        together = np.full((len(x), 1), len(x), np.int32)
        return pb_utils.InferenceResponse([pb_utils.Tensor("Y", x * 2), pb_utils.Tensor("together", together)])
