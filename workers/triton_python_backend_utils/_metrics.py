"""A model's own Prometheus metrics. Without a server they keep their values to themselves."""

import json
import math
import re
from collections.abc import Mapping, Sequence

from inferbus.system.errors import InferError
from triton_python_backend_utils import _host
from triton_python_backend_utils._errors import TritonModelException

_NAME = re.compile(r"(?!nv_(inference|cache|cpu|model)_)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!le$)[a-zA-Z_][a-zA-Z0-9_]*")


class Metric:
    def __init__(self, family: "MetricFamily", labels: Mapping[str, str], buckets: Sequence[float] | None) -> None:
        if stray := [label for label in labels if not _LABEL.fullmatch(label)]:
            raise TritonModelException(f"a label is named {stray[0]!r}; expected letters, digits and _")
        bounds = [float(bound) for bound in buckets or () if math.isfinite(bound)]
        if (buckets is None) == (family.kind == MetricFamily.HISTOGRAM) or bounds != sorted(set(bounds)):
            raise TritonModelException("a histogram needs buckets in rising order, and no other metric takes any")
        self._kind, self._value = family.kind, 0.0
        described = {"name": family.name, "description": family.description, "kind": family.kind, "bounds": bounds}
        definition = json.dumps(described | {"labels": {key: str(value) for key, value in labels.items()}})
        try:
            self._number = _host.server.open_metric(definition) if _host.server else 0
        except InferError as error:
            raise TritonModelException(error.message) from None

    def increment(self, value: float) -> None:
        if self._kind == MetricFamily.COUNTER and value < 0:
            raise TritonModelException(f"a counter cannot go down by {-value}; use a gauge")
        self._update("increment", value, MetricFamily.COUNTER, MetricFamily.GAUGE)

    def set(self, value: float) -> None:
        self._update("set", value, MetricFamily.GAUGE)

    def observe(self, value: float) -> None:
        self._update("observe", value, MetricFamily.HISTOGRAM)

    def value(self) -> float:
        self._check_kind("value", MetricFamily.COUNTER, MetricFamily.GAUGE)
        return _host.server.read_metric(self._number) if _host.server else self._value

    def _update(self, action: str, value: float, *kinds: str) -> None:
        self._check_kind(action, *kinds)
        self._value = float(value) + (0 if action == "set" else self._value)
        if _host.server:
            _host.server.update_metric(self._number, action, float(value))

    def _check_kind(self, action: str, *kinds: str) -> None:
        if self._kind not in kinds:
            raise TritonModelException(f"a {self._kind} has no {action}; that is for a {' or a '.join(kinds)}")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"

    def __init__(self, name: str, description: str, kind: str) -> None:
        if not _NAME.fullmatch(name):
            raise TritonModelException(
                f"a metric is named {name!r}; expected letters, digits and _, and not a server's"
            )
        if kind not in (self.COUNTER, self.GAUGE, self.HISTOGRAM):
            raise TritonModelException(f"a metric's kind is {kind!r}; expected one such as MetricFamily.COUNTER")
        self.name, self.description, self.kind = name, str(description), kind

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> Metric:
        return Metric(self, labels or {}, buckets)
