"""Finds the layers that INT8 speeds up, and evens out the ranges of their inputs.

A few channels of a transformer's activations are far larger than the rest, which one 8-bit scale then flattens.
Dividing each channel by a factor, and multiplying its weights by the same, changes no answer and shares the difficulty
between the two. The idea is SmoothQuant's; here the factors come from the activations alone.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from inferbus.protocol.arrays import Array
from inferbus.samples.requests import Sample
from inferbus_workers.tools.optimize import graphs

CONVOLUTIONS, PRODUCTS = ("Conv", "ConvTranspose"), ("MatMul", "Gemm")

_STRENGTH = 0.6  # 0 leaves all the difficulty with the activations, and 1 gives it all to the weights
_TINY = 1e-5


@dataclass
class _Feed:
    """A tensor, and the layers that take it as their first input."""

    layers: list[onnx.NodeProto]
    peaks: Any = 0.0  # by channel
    energies: Any = 0.0  # by channel: the sum, over samples, of the mean square


def smooth_and_rank(model: onnx.ModelProto, path: Path, samples: Sequence[Sample]) -> list[str]:
    """`model` is the one at `path`. Gives its layers' names, first those that are likely to bear INT8 best."""
    weights = {t.name: t for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    feeds: dict[tuple[str, int], _Feed] = {}
    for node in model.graph.node:
        if _is_layer(node, weights):
            feeds.setdefault((node.input[0], 1 if node.op_type in CONVOLUTIONS else -1), _Feed([])).layers.append(node)
    if feeds:
        _observe(path, feeds, samples)
    uses = Counter(name for node in model.graph.node for name in node.input)
    crests: dict[str, float] = {}
    for (name, axis), feed in feeds.items():
        can_smooth = axis == -1 and all(uses[layer.input[1]] == 1 for layer in feed.layers)
        factors = _smooth(model, name, feed, weights) if can_smooth else 1.0
        crest = np.max(feed.peaks / factors) / (np.sqrt(np.mean(feed.energies / factors**2)) + _TINY)
        crests |= {layer.name: float(crest) for layer in feed.layers}
    return sorted(crests, key=crests.__getitem__)


def _is_layer(node: onnx.NodeProto, weights: dict[str, onnx.TensorProto]) -> bool:
    if node.op_type not in (*CONVOLUTIONS, *PRODUCTS) or node.input[1] not in weights or node.input[0] in weights:
        return False
    return node.op_type in CONVOLUTIONS or (len(weights[node.input[1]].dims) == 2 and not _is_set(node, "transA"))


def _observe(path: Path, feeds: dict[tuple[str, int], _Feed], samples: Sequence[Sample]) -> None:
    for seen in graphs.watch(path, list({name for name, _ in feeds}), samples):
        for (name, axis), feed in feeds.items():
            if seen[name].size:
                by_channel = np.moveaxis(seen[name], axis, -1).reshape(-1, seen[name].shape[axis])
                feed.peaks = np.maximum(feed.peaks, np.abs(by_channel).max(0))
                feed.energies = feed.energies + np.mean(by_channel**2, 0)


def _smooth(model: onnx.ModelProto, name: str, feed: _Feed, weights: dict[str, onnx.TensorProto]) -> Array:
    matrices = [numpy_helper.to_array(weights[layer.input[1]]) for layer in feed.layers]
    by_row = [m.T if _is_set(layer, "transB") else m for layer, m in zip(feed.layers, matrices, strict=True)]
    # A channel that the samples hardly use would get a huge gain, and then overflow on the first request that does.
    peaks = np.maximum(feed.peaks, max(_TINY, float(np.median(feed.peaks)) / 4))
    factors: Array = (peaks**_STRENGTH).astype(np.float32)
    gains, smoothed = f"{name}_gains", f"{name}_smoothed"
    for layer, matrix in zip(feed.layers, by_row, strict=True):
        scaled = matrix * factors[:, None]
        scaled = scaled.T if _is_set(layer, "transB") else scaled
        weights[layer.input[1]].CopyFrom(numpy_helper.from_array(scaled, layer.input[1]))
        layer.input[0] = smoothed
    model.graph.initializer.append(numpy_helper.from_array(1 / factors, gains))
    place = next(index for index, node in enumerate(model.graph.node) if node.name == feed.layers[0].name)
    model.graph.node.insert(place, helper.make_node("Mul", [name, gains], [smoothed], smoothed))
    return factors


def _is_set(node: onnx.NodeProto, switch: str) -> bool:
    return any(attribute.name == switch and attribute.i for attribute in node.attribute)
