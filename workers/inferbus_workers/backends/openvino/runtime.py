"""Imports OpenVINO with its telemetry off. Everything else takes `ov` from here."""

import sys

# The import itself sends an event, unless it cannot find this module; it then uses a stub of its own.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402

__all__ = ["ov"]
