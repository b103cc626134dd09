"""What someone would write to embed a file of texts with no server: MODEL TOKENIZER TEXTS OUTPUT ROWS ORDER."""

import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime as ort
from tokenizers import Tokenizer

MAX_TOKENS = 256
FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def main(model: str, vocabulary: str, source: str, target: str, rows: str, order: str) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    tokenizer = Tokenizer.from_file(vocabulary)
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    texts = Path(source).read_text().splitlines()
    places = sorted(range(len(texts)), key=lambda place: len(texts[place]) if order == "sorted" else place)
    embeddings: dict[int, np.ndarray] = {}
    for start in range(0, len(texts), int(rows)):
        batch = places[start : start + int(rows)]
        tokens = tokenizer.encode_batch([texts[place] for place in batch])
        inputs = {name: np.array([getattr(row, field) for row in tokens], np.int64) for name, field in FIELDS.items()}
        sums = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None].astype(np.float32)).sum(axis=1)
        embeddings.update(zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))
    np.save(target, np.stack([embeddings[place] for place in range(len(texts))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
