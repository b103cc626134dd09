"""`inferbus optimize`: converts an ONNX model, holds the result against the original, and adds it as a version."""
