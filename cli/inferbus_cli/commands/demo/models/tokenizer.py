"""Turns each request's texts into token ids, padded to the longest."""

from typing import Any

import numpy as np
from tokenizers import Tokenizer

import triton_python_backend_utils as pb_utils

MAX_TOKENS = 256
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.tokenizer = Tokenizer.from_file(f"{pb_utils.get_model_dir()}/tokenizer.json")
        self.tokenizer.enable_truncation(MAX_TOKENS)
        self.tokenizer.enable_padding()

    def execute(self, requests: list[Any]) -> list[pb_utils.InferenceResponse]:
        return [self.tokenize(request.inputs()[0].as_numpy()) for request in requests]

    def tokenize(self, texts: Any) -> pb_utils.InferenceResponse:
        rows = self.tokenizer.encode_batch([text.decode(errors="replace") for text in texts.ravel()])
        arrays = {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in FIELDS.items()}
        return pb_utils.InferenceResponse([pb_utils.Tensor(name, array) for name, array in arrays.items()])
